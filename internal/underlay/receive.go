package underlay

import (
	"golang.org/x/sys/unix"

	"ipoibd/roce"
)

// maxDatagram holds any UDP datagram, coalesced or not.
const maxDatagram = 1 << 16

// A Receiver reads trains. It is not safe for concurrent use.
type Receiver struct {
	headers   []mmsghdr
	envelopes []envelope
	buffer    []byte
	trains    []roce.Train
}

// NewReceiver returns a receiver that takes up to so many trains in one system call.
func NewReceiver(trains int) *Receiver {
	r := &Receiver{buffer: make([]byte, trains*maxDatagram), trains: make([]roce.Train, trains)}
	r.headers, r.envelopes = newMessages(trains)
	for i := range r.envelopes {
		r.envelopes[i].vector.Base = &r.buffer[i*maxDatagram]
		r.envelopes[i].vector.SetLen(maxDatagram)
		r.rearm(i)
	}
	return r
}

// rearm restores the lengths that the kernel overwrites.
func (r *Receiver) rearm(i int) {
	r.headers[i].Namelen = uint32(len(r.envelopes[i].name))
	r.headers[i].SetControllen(len(r.envelopes[i].control) * cmsgSpace)
}

// Receive returns the trains waiting at s, if any. They are valid until the next call.
func (r *Receiver) Receive(s *Socket) []roce.Train {
	// An unconnected socket hears of no ICMP errors, so any error means "nothing now".
	n, _ := mmsg(unix.SYS_RECVMMSG, s.fd, r.headers)
	for i := range n {
		h, envelope, t := &r.headers[i], &r.envelopes[i], &r.trains[i]
		t.Path = s.local
		t.Path.Src, t.Path.SrcPort = envelope.getName()
		t.Data = r.buffer[i*maxDatagram:][:h.n:h.n]
		t.Segment = len(t.Data)
		for j := range int(h.Controllen) / cmsgSpace {
			readControl(&envelope.control[j], t)
		}
		r.rearm(i)
	}
	return r.trains[:n]
}

func readControl(c *cmsg, t *roce.Train) {
	switch {
	case c.Level == unix.IPPROTO_UDP && c.Type == unix.UDP_GRO:
		t.Segment = c.int()
	case c.Level == unix.IPPROTO_IP && c.Type == unix.IP_TOS:
		t.Path.Class = roce.TrafficClass(c.data[0]) // alone among these, a byte
	case c.Level == unix.IPPROTO_IPV6 && c.Type == unix.IPV6_TCLASS:
		t.Path.Class = roce.TrafficClass(c.int())
	case c.Level == unix.IPPROTO_IP && c.Type == unix.IP_TTL,
		c.Level == unix.IPPROTO_IPV6 && c.Type == unix.IPV6_HOPLIMIT:
		t.Path.HopLimit = uint8(c.int())
	}
}
