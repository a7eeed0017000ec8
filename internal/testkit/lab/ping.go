package lab

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

// lateReply is how long after the last request a series waits for its replies.
const lateReply = time.Second

// icmpHeader is the length of the header of an echo message.
const icmpHeader = 8

// A pinger is an ICMP socket in a host. It is much cheaper than running ping.
//
// The goroutine that sends also reads. On a busy machine a goroutine that only
// read would hardly run, and its replies would count as missing.
type pinger struct {
	socket *net.UDPConn
	raw    syscall.RawConn
}

// An echo is a reply to a pinger's request. Its arrival is when it reached the socket.
type echo struct {
	from          netip.Addr
	sent, arrived time.Time
}

func (h *Host) newPinger() *pinger {
	h.t.Helper()
	h.Sysctl("net.ipv4.ping_group_range", "0 0")
	p := &pinger{}
	must(h.t, h.Do(func() error {
		c, err := icmp.ListenPacket("udp4", "0.0.0.0")
		if err != nil {
			return err
		}
		p.socket = c.IPv4PacketConn().PacketConn.(*net.UDPConn)
		h.t.Cleanup(p.close)
		p.raw, err = p.socket.SyscallConn()
		return errors.Join(err, enlargeBuffers(p.socket), enableTimestamps(p.socket))
	}), "opening an ICMP socket on "+h.Name)
	return p
}

// replies returns the replies that have arrived since the last call. It does not wait.
func (p *pinger) replies() (echoes []echo) {
	data := make([]byte, 128)
	control := make([]byte, timestampSpace)
	_ = p.raw.Control(func(fd uintptr) {
		for {
			_, _, _, from, err := unix.Recvmsg(int(fd), data, control, unix.MSG_DONTWAIT)
			if err != nil {
				return
			}
			source := netip.AddrFrom4(from.(*unix.SockaddrInet4).Addr)
			echoes = append(echoes, echo{from: source, sent: sendTime(data[icmpHeader:]), arrived: arrivalTime(control)})
		}
	})
	return echoes
}

// send sends one echo request. A request that the kernel refuses counts as lost.
func (p *pinger) send(to netip.Addr) {
	request := [64]byte{0: byte(ipv4.ICMPTypeEcho)} // The kernel fills in the rest of the header.
	putSendTime(request[icmpHeader:])
	_, _ = p.socket.WriteToUDPAddrPort(request[:], netip.AddrPortFrom(to, 0))
}

func (p *pinger) close() { _ = p.socket.Close() }

// Pings is the outcome of a series of echo requests.
type Pings struct {
	Sent int
	RTTs []time.Duration // of those answered, shortest first
}

// Lost returns how many requests had no answer.
func (p Pings) Lost() int { return p.Sent - len(p.RTTs) }

// Percentile returns the round trip within which that share of the answers came.
func (p Pings) Percentile(percent float64) time.Duration {
	return Durations(p.RTTs).Percentile(percent)
}

// PingSeries sends small echo requests to an IPv4 address at even intervals for so long.
func (h *Host) PingSeries(to netip.Addr, interval, length time.Duration) Pings {
	h.t.Helper()
	p := h.newPinger()
	defer p.close()
	pings := Pings{Sent: int(length / interval)}
	answered := map[time.Time]bool{}
	collect := func() {
		for _, e := range p.replies() {
			if !answered[e.sent] {
				answered[e.sent] = true
				pings.RTTs = append(pings.RTTs, e.arrived.Sub(e.sent))
			}
		}
	}
	start := time.Now()
	for i := range pings.Sent {
		time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
		p.send(to)
		collect()
	}
	deadline := time.Now().Add(lateReply)
	for pings.Lost() > 0 && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
		collect()
	}
	slices.Sort(pings.RTTs)
	return pings
}

// PingAll has each of two or more hosts ping the Overlay4 address of every other, every
// 2 s from the same moment. It ends with the round in which every ordered pair has had an
// answer, or at the limit. It returns how many pairs had an answer, and how long the slowest
// waited. If any had none, that time is the limit.
func PingAll(hosts []*Host, limit time.Duration) (answered int, took time.Duration) {
	hosts[0].t.Helper()
	var pingers []*pinger
	for _, h := range hosts {
		pingers = append(pingers, h.newPinger())
	}
	answers := firstAnswers{start: time.Now(), limit: limit, times: map[[2]netip.Addr]time.Duration{}}
	pairs := len(hosts) * (len(hosts) - 1)
	ctx, stop := context.WithTimeout(context.Background(), limit)
	defer stop()
	var pinging sync.WaitGroup
	for i, p := range pingers {
		pinging.Go(func() {
			defer p.close()
			rounds := time.Tick(2 * time.Second)
			for ctx.Err() == nil {
				for _, to := range slices.Concat(hosts[:i], hosts[i+1:]) {
					p.send(to.Overlay4)
				}
				select {
				case <-rounds:
				case <-ctx.Done():
				}
				total := answers.add(hosts[i].Overlay4, p.replies())
				if total == pairs {
					stop()
				}
			}
		})
	}
	pinging.Wait()
	if len(answers.times) < pairs {
		return len(answers.times), limit
	}
	return pairs, slices.Max(slices.Collect(maps.Values(answers.times)))
}

// firstAnswers records how long each ordered pair of hosts waited for its first answer.
type firstAnswers struct {
	start time.Time
	limit time.Duration

	mu    sync.Mutex
	times map[[2]netip.Addr]time.Duration
}

// add records the replies to one host, and returns how many pairs have had an answer.
func (f *firstAnswers) add(to netip.Addr, replies []echo) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range replies {
		pair := [2]netip.Addr{to, e.from}
		took := e.arrived.Sub(f.start)
		if _, known := f.times[pair]; !known && took <= f.limit {
			f.times[pair] = took
		}
	}
	return len(f.times)
}
