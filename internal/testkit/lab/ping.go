package lab

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
)

// lateReply is how long after the last request a series waits for its replies.
const lateReply = time.Second

// icmpHeader is the length of the header of an echo message.
const icmpHeader = 8

// A pinger is an ICMP socket in a host. It is much cheaper than running ping.
type pinger struct {
	socket  *net.UDPConn
	reading sync.WaitGroup
}

// An echo is a reply to a pinger's request.
type echo struct {
	from          netip.Addr
	sent, arrived time.Time
}

// newPinger calls onReply with each reply, from one goroutine, until close is called.
func (h *Host) newPinger(onReply func(echo)) *pinger {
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
		return errors.Join(enlargeBuffers(p.socket), enableTimestamps(p.socket))
	}), "opening an ICMP socket on "+h.Name)
	p.reading.Go(func() {
		readTimestamped(p.socket, func(data []byte, from netip.Addr, arrived time.Time) {
			onReply(echo{from: from, sent: sendTime(data[icmpHeader:]), arrived: arrived})
		})
	})
	return p
}

// send sends one echo request. A request that the kernel refuses counts as lost.
func (p *pinger) send(to netip.Addr) {
	request := [64]byte{0: byte(ipv4.ICMPTypeEcho)} // The kernel fills in the rest of the header.
	putSendTime(request[icmpHeader:])
	_, _ = p.socket.WriteToUDPAddrPort(request[:], netip.AddrPortFrom(to, 0))
}

func (p *pinger) close() {
	_ = p.socket.Close()
	p.reading.Wait()
}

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
	pings := Pings{Sent: int(length / interval)}
	answered := map[time.Time]bool{}
	complete := make(chan struct{})
	p := h.newPinger(func(e echo) {
		if answered[e.sent] {
			return
		}
		answered[e.sent] = true
		pings.RTTs = append(pings.RTTs, e.arrived.Sub(e.sent))
		if pings.Lost() == 0 {
			close(complete)
		}
	})
	start := time.Now()
	for i := range pings.Sent {
		time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
		p.send(to)
	}
	select {
	case <-complete:
	case <-time.After(lateReply):
	}
	p.close()
	slices.Sort(pings.RTTs)
	return pings
}

// PingAll has each host ping the Overlay4 address of every other, every 2 s from
// the same moment. It returns when every ordered pair has had an answer, or at
// the limit, with how many have and the time that it took. The time of an answer
// is when it reached its socket, because on a busy machine it is read much later.
func PingAll(hosts []*Host, limit time.Duration) (answered int, took time.Duration) {
	hosts[0].t.Helper()
	var (
		mu       sync.Mutex
		pairs    = map[[2]netip.Addr]bool{}
		latest   time.Time // when the last of pairs had its first answer
		complete = make(chan struct{})
		pingers  []*pinger
	)
	for _, h := range hosts {
		pingers = append(pingers, h.newPinger(func(e echo) {
			mu.Lock()
			defer mu.Unlock()
			pair := [2]netip.Addr{h.Overlay4, e.from}
			if pairs[pair] {
				return
			}
			pairs[pair] = true
			if e.arrived.After(latest) {
				latest = e.arrived
			}
			if len(pairs) == len(hosts)*(len(hosts)-1) {
				close(complete)
			}
		}))
	}
	start := time.Now()
	done := make(chan struct{})
	var sending sync.WaitGroup
	for i, p := range pingers {
		sending.Go(func() {
			rounds := time.Tick(2 * time.Second)
			for {
				// Go runs goroutines that a timer has woken before those that have input.
				// On a busy machine the senders would otherwise starve the readers.
				runtime.Gosched()
				for _, to := range slices.Concat(hosts[:i], hosts[i+1:]) {
					p.send(to.Overlay4)
				}
				select {
				case <-rounds:
				case <-done:
					return
				}
			}
		})
	}
	select {
	case <-complete:
	case <-time.After(time.Until(start.Add(limit))):
	}
	mu.Lock()
	answered = len(pairs)
	took = time.Since(start)
	if answered == len(hosts)*(len(hosts)-1) {
		took = latest.Sub(start)
	}
	mu.Unlock()
	close(done)
	for _, p := range pingers {
		p.close()
	}
	sending.Wait()
	return answered, took
}
