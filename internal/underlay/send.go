package underlay

import (
	"encoding/binary"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/roce"
)

// maxStall is how long trains wait for a full socket. After that they are
// dropped until it has room again.
const maxStall = 250 * time.Millisecond

// A Sender sends batches. It is not safe for concurrent use.
type Sender struct {
	headers   []mmsghdr
	envelopes []envelope
}

// A Result is what became of a batch. The counts are of packets dropped.
type Result struct {
	TooBig      int // larger than the device's MTU
	Unreachable int // no route, or the address or device has gone
	Stalled     int // the socket has been full for too long
	Failed      int // any other error, such as a firewall's

	// Blocked means that the batch still holds trains. Send it again when Fd
	// polls writable, or at Retry.
	Blocked bool
	Fd      int
	Retry   roce.Time

	// Refused is the error with which the kernel refused UDP segmentation, if
	// it did. The batch has then been unsegmented for good, and nothing lost.
	Refused unix.Errno
}

// NewSender returns a sender that puts up to so many trains in one system call.
func NewSender(trains int) *Sender {
	s := new(Sender)
	s.headers, s.envelopes = newMessages(trains)
	return s
}

// Send sends b's trains, in order, and discards from b those it has dealt with.
func (s *Sender) Send(now roce.Time, b *roce.Batch, table Table) (r Result) {
	for len(b.Trains()) > 0 && !r.Blocked {
		s.stepBatch(now, b, table, &r)
	}
	return r
}

func (s *Sender) stepBatch(now roce.Time, b *roce.Batch, table Table, r *Result) {
	done, refused := s.step(now, b.Trains(), table, r)
	if refused {
		b.Unsegment() // so the first train is now the packet that proved it
	}
	b.Discard(done)
}

// step deals with some of the leading trains, or else notes in r that their
// socket is full. If segmentation is refused, only the first packet has left.
func (s *Sender) step(now roce.Time, trains []roce.Train, table Table, r *Result) (done int, refused bool) {
	first := &trains[0]
	out := table.outlet(&first.Path)
	if out == nil {
		r.Unreachable += first.Packets()
		return 1, false
	}
	n, errno := s.send(out, trains)
	switch {
	case n > 0:
		if out.stallAt.Load() != 0 {
			out.stallAt.Store(0)
		}
		return n, false
	case errno == unix.EAGAIN:
		out.stallAt.CompareAndSwap(0, int64(now.Add(maxStall)))
		if retry := roce.Time(out.stallAt.Load()); now < retry {
			r.Blocked, r.Fd, r.Retry = true, out.fd, retry
			return 0, false
		}
		r.Stalled += first.Packets()
	case s.segmentationRefused(out, first, errno):
		r.Refused = errno
		return 1, true
	default:
		r.count(errno, first.Packets())
	}
	return 1, false
}

// segmentationRefused tells whether a train failed for being a train, by
// sending its first packet alone. The error does not say: EINVAL is also what
// older kernels answer when the MTU has fallen below the segment size.
func (s *Sender) segmentationRefused(out *outlet, t *roce.Train, errno unix.Errno) bool {
	if t.Packets() == 1 || (errno != unix.EIO && errno != unix.EINVAL && errno != unix.EOPNOTSUPP) {
		return false
	}
	single := [1]roce.Train{{Path: t.Path, Data: t.Data[:t.Segment], Segment: t.Segment}}
	n, _ := s.send(out, single[:])
	return n == 1
}

func (r *Result) count(errno unix.Errno, packets int) {
	switch errno {
	case unix.EMSGSIZE:
		r.TooBig += packets
	case unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV, unix.ENXIO, unix.EADDRNOTAVAIL:
		r.Unreachable += packets
	default:
		r.Failed += packets
	}
}

// send offers the kernel the leading trains that leave by out, and returns how
// many it took, or else the first one's error.
func (s *Sender) send(out *outlet, trains []roce.Train) (int, unix.Errno) {
	first := &trains[0].Path
	classOnSocket := out.priority != 0
	n := 0
	for ; n < min(len(trains), len(s.headers)); n++ {
		p := &trains[n].Path
		if p.SrcPort != first.SrcPort || p.Index != first.Index || (classOnSocket && p.Class != first.Class) {
			break
		}
		s.describe(n, &trains[n], classOnSocket)
	}
	if classOnSocket {
		out.mu.Lock()
		defer out.mu.Unlock()
		out.setClass(first.Class)
	}
	return mmsg(unix.SYS_SENDMMSG, out.fd, s.headers[:n])
}

func (s *Sender) describe(i int, t *roce.Train, classOnSocket bool) {
	h, envelope := &s.headers[i], &s.envelopes[i]
	h.Namelen = envelope.setName(&t.Path.Dst, t.Path.DstPort)
	envelope.vector.Base = unsafe.SliceData(t.Data)
	envelope.vector.SetLen(len(t.Data))

	used := 0
	if t.Path.Class != 0 && !classOnSocket {
		level, kind := int32(unix.IPPROTO_IPV6), int32(unix.IPV6_TCLASS)
		if h.Namelen == unix.SizeofSockaddrInet4 {
			level, kind = unix.IPPROTO_IP, unix.IP_TOS
		}
		binary.NativeEndian.PutUint32(envelope.control[used].set(level, kind, 4), uint32(t.Path.Class))
		used++
	}
	if t.Segment > 0 && t.Segment < len(t.Data) {
		binary.NativeEndian.PutUint16(envelope.control[used].set(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 2), uint16(t.Segment))
		used++
	}
	h.SetControllen(used * cmsgSpace)
}

func (out *outlet) setClass(class roce.TrafficClass) {
	if out.class == class {
		return
	}
	// Setting the TOS resets the priority. Neither fails on a socket that has taken both before.
	out.class = class
	_ = unix.SetsockoptInt(out.fd, unix.IPPROTO_IP, unix.IP_TOS, int(class))
	_ = unix.SetsockoptInt(out.fd, unix.SOL_SOCKET, unix.SO_PRIORITY, out.priority)
}
