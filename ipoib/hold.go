package ipoib

import (
	"time"

	"ipoibd/rc"
	"ipoibd/roce"
)

// Packets wait while their next hop is resolved or their peer is dialled. Past
// the soft limit a queue still takes its first packet, so that destinations
// that never answer cannot cost a healthy one its first ping.
const (
	maxHeldPackets = 256     // in one queue
	maxHeldBytes   = 1 << 20 // in one queue
	softHeldBytes  = 3 << 20 // on one link
	hardHeldBytes  = 20 << 20

	connectTimeout = 8 * time.Second
)

type holdQueue struct {
	messages fifo[*rc.Message]
	bytes    int
	since    roce.Time
}

func (q *holdQueue) len() int { return q.messages.len() }

func (l *link) hold(now roce.Time, q *holdQueue, m outbound) {
	limit := softHeldBytes
	if q.len() == 0 {
		limit, q.since = hardHeldBytes, now
	}
	var kept *rc.Message
	if l.heldBytes < limit && q.len() < maxHeldPackets && q.bytes < maxHeldBytes {
		kept = m.copyTo(l.device.pool)
	}
	if kept == nil {
		l.drop(dropHoldFull)
		return
	}
	q.messages.push(kept)
	q.bytes += cap(kept.Data)
	l.heldBytes += cap(kept.Data)
}

// release empties q into take, which may hold a packet again.
func (l *link) release(q *holdQueue, take func(outbound)) {
	messages := q.messages
	l.heldBytes -= q.bytes
	*q = holdQueue{}
	for m, ok := messages.pop(); ok; m, ok = messages.pop() {
		take(outbound{data: m.Data, flow: flow(m.Flow)})
		l.device.pool.Put(m)
	}
}

// flush tries again to send what p holds.
func (p *peer) flush(now roce.Time) {
	since := p.held.since
	p.link.release(&p.held, func(m outbound) { p.send(now, m) })
	p.held.since = since
}

func (p *peer) advanceHold(now roce.Time) {
	if p.held.len() == 0 {
		return
	}
	if deadline := p.held.since.Add(connectTimeout); now < deadline {
		p.link.wakeAbout(deadline)
		return
	}
	p.dropHeld()
	if len(p.conns) == 0 && !p.up {
		p.link.cm.Disconnect(now, p.key, errSilent)
	}
}

func (p *peer) dropHeld() {
	p.link.release(&p.held, func(outbound) { p.link.drop(dropNoConnection) })
}

func (l *link) dropHeld() {
	for _, p := range l.peerList {
		p.dropHeld()
	}
	for _, n := range l.neighbors.asking {
		l.release(&n.held, func(outbound) { l.drop(dropUnresolved) })
	}
}
