package lab

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Durations is a set of measured times, in any order.
type Durations []time.Duration

// Percentile returns the shortest time that so many percent of the set do not
// exceed. For an empty set it returns the longest possible time.
func (d Durations) Percentile(percent float64) time.Duration {
	if len(d) == 0 {
		return math.MaxInt64
	}
	rank := int(math.Ceil(percent / 100 * float64(len(d))))
	return slices.Sorted(slices.Values(d))[max(rank, 1)-1]
}

// A UDPFlow is a steady flow of UDP packets whose one-way delay and loss are measured.
type UDPFlow struct {
	sender   *Load
	in       *net.UDPConn
	reading  sync.WaitGroup
	received atomic.Int64
	delays   Durations
}

// A UDPResult is the outcome of a UDPFlow.
type UDPResult struct {
	Sent   int
	Delays Durations // one for each packet that arrived
}

// LostPercent returns the percentage of packets that did not arrive.
func (r UDPResult) LostPercent() float64 {
	return 100 * float64(r.Sent-len(r.Delays)) / float64(r.Sent)
}

// SendUDP starts sending packets with a payload of size bytes, at least 8, to an
// IPv4 address of another host.
func (h *Host) SendUDP(to *Host, addr netip.Addr, size, perSecond int) *UDPFlow {
	h.t.Helper()
	out := h.ListenUDP(netip.IPv4Unspecified(), 0)
	f := &UDPFlow{in: to.ListenUDP(addr, 0), sender: newLoad(h.t)}
	must(h.t, errors.Join(enlargeBuffers(out), enlargeBuffers(f.in), enableTimestamps(f.in)), "preparing a UDP flow")
	f.reading.Go(func() {
		readTimestamped(f.in, func(payload []byte, arrived time.Time) {
			f.delays = append(f.delays, arrived.Sub(sendTime(payload)))
			f.received.Add(1)
		})
	})

	destination := f.in.LocalAddr().(*net.UDPAddr).AddrPort()
	payload := make([]byte, size)
	f.sender.repeat(perSecond, func() {
		putSendTime(payload)
		_, _ = out.WriteToUDPAddrPort(payload, destination) // A packet that the kernel refuses counts as lost.
		f.sender.done.Add(1)
	})
	return f
}

// Stop ends the flow, waits for the packets that are still under way, and returns the result.
func (f *UDPFlow) Stop() UDPResult {
	const latestArrival = 2 * time.Second
	f.sender.Stop()
	sent := f.sender.Done()
	deadline := time.Now().Add(latestArrival)
	for int(f.received.Load()) < sent && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
	}
	_ = f.in.Close()
	f.reading.Wait()
	return UDPResult{Sent: sent, Delays: f.delays}
}

// putSendTime writes the present time to the start of a payload. All hosts share one clock.
func putSendTime(payload []byte) {
	binary.BigEndian.PutUint64(payload, uint64(time.Now().UnixNano()))
}

func sendTime(payload []byte) time.Time {
	return time.Unix(0, int64(binary.BigEndian.Uint64(payload)))
}

// enableTimestamps makes the kernel record when each packet arrives, so that a
// measured delay does not include the time that this process takes to read it.
func enableTimestamps(socket *net.UDPConn) error {
	return setOption(socket, unix.SO_TIMESTAMPNS_NEW, 1)
}

// timestampSpace is the size of the control message that holds a packet's arrival time.
var timestampSpace = unix.CmsgSpace(16)

func arrivalTime(control []byte) time.Time {
	timespec := control[unix.CmsgLen(0):]
	seconds := int64(binary.NativeEndian.Uint64(timespec))
	nanoseconds := int64(binary.NativeEndian.Uint64(timespec[8:]))
	return time.Unix(seconds, nanoseconds)
}

// readTimestamped calls handle with the start of each packet until the socket is closed.
func readTimestamped(socket *net.UDPConn, handle func(data []byte, arrived time.Time)) {
	data := make([]byte, 128)
	control := make([]byte, timestampSpace)
	for {
		_, _, _, _, err := socket.ReadMsgUDPAddrPort(data, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			continue // An ICMP error has arrived in place of a packet.
		}
		handle(data, arrivalTime(control))
	}
}

// enlargeBuffers keeps bursts, and packets that wait for ARP, from filling a
// socket. In a user namespace the system's limits apply.
func enlargeBuffers(socket *net.UDPConn) error {
	const size = 16 << 20
	err := errors.Join(setOption(socket, unix.SO_SNDBUFFORCE, size), setOption(socket, unix.SO_RCVBUFFORCE, size))
	if err == nil {
		return nil
	}
	return errors.Join(socket.SetWriteBuffer(size), socket.SetReadBuffer(size))
}

func setOption(socket *net.UDPConn, option, value int) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, option, value) })
	return errors.Join(controlErr, err)
}
