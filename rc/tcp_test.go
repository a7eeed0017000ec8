//go:build !race

package rc

import (
	"encoding/binary"
	"math"
	"time"

	"ipoibd/roce"
)

// tcpFlow models a CUBIC sender on a path that keeps order. A gap in the
// acknowledgements is a loss. Goodput counts arrivals, so nothing is resent.
type tcpFlow struct {
	f        *fabric
	segment  int
	transmit func(number uint64)

	window, peak, reno float64 // segments; peak is 0 in slow start
	maxWindow          float64
	sent, acked        uint64
	recovered          uint64 // losses up to here have been answered
	cutAt, ackedAt     roce.Time
	goodput            int
}

func (f *fabric) newTCP(segment int, transmit func(uint64)) *tcpFlow {
	l := &tcpFlow{f: f, segment: segment, transmit: transmit, window: 10, maxWindow: float64(8 << 20 / segment)}
	f.at(f.now, l.watch)
	return l
}

// bareTCP starts a flow straight through the port.
func (f *fabric) bareTCP() (l *tcpFlow) {
	var leftAt roce.Time
	l = f.newTCP(1448, func(n uint64) {
		leftAt = max(leftAt, f.now.Add(time.Duration(f.rng.Int64N(int64(f.wake)+1))))
		f.at(leftAt, func() { f.enqueue(1514, func() { f.cross(false, func() { l.arrive(n) }) }) })
	})
	return l
}

// tunnelledTCP starts a flow in a connection of its own, at the default MTU.
func (f *fabric) tunnelledTCP() {
	c := f.connect()
	c.sending = false
	c.tcp = f.newTCP(65468, func(n uint64) {
		m := c.sender.pool.Get(65524)
		m.Flow = bulkFlow
		binary.BigEndian.PutUint64(m.Data, n)
		c.sender.qp.Send(f.now, m)
		f.wakeUp(c.sender, f.now)
	})
}

// watch starts the flow, and restarts it when all in flight was lost.
func (l *tcpFlow) watch() {
	if l.f.now.Sub(l.ackedAt) > 200*ms+4*l.f.delay+serialization(l.f.buffer+4*l.segment, l.f.port) {
		l.acked, l.ackedAt = l.sent, l.f.now
	}
	l.send()
	l.f.at(l.f.now.Add(100*ms), l.watch)
}

func (l *tcpFlow) send() {
	for float64(l.sent-l.acked+1) <= min(l.window, l.maxWindow) {
		l.sent++
		l.transmit(l.sent)
	}
}

func (l *tcpFlow) arrive(n uint64) {
	l.goodput += l.segment
	l.f.cross(true, func() { l.acknowledge(n) })
}

func (l *tcpFlow) acknowledge(n uint64) {
	switch {
	case n > l.acked+1 && n > l.recovered+1:
		l.peak, l.cutAt, l.recovered = l.window, l.f.now, l.sent
		l.window = max(0.7*l.window, 2)
		l.reno = l.window
	case n <= l.recovered:
	case l.peak == 0:
		l.window++
	default:
		t := l.f.now.Sub(l.cutAt).Seconds() - math.Cbrt(0.3*l.peak/0.4)
		l.reno += 0.53 / l.window
		l.window = max(l.window+min(max(l.peak+0.4*t*t*t-l.window, 0)/l.window, 0.5), l.reno)
	}
	l.acked, l.ackedAt = max(l.acked, n), l.f.now
	l.send()
}
