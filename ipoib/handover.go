package ipoib

import (
	"errors"
	"slices"
	"time"

	"ipoibd/roce"
)

// A plain peer's new connection may be a further one, or its first after a
// restart, and nothing in the REQ says which. If the old one still has data out,
// packets wait until it has either delivered that or stalled. They would be
// reordered on the new connection, and lost on a dead one.

const (
	handoverPoll = 5 * time.Millisecond
	// forsakenAfter leaves time for one resend to be answered.
	forsakenAfter = time.Second
)

var errSuperseded = errors.New("stalled, and the peer has opened a newer connection")

// startHandover follows the establishment of a connection.
func (p *peer) startHandover(now roce.Time) {
	for _, s := range p.slots {
		if c := s.current; c != nil && c != s.target && !c.Extended && !c.qp.Idle() {
			p.handover = c
			p.link.wake(now)
		}
	}
}

func (p *peer) advanceHandover(now roce.Time) {
	switch c := p.handover; {
	case c == nil:
	case c.qp.Idle():
		p.handover = nil
		p.flush(now)
	case c.qp.Stalled(now) >= stallLimit:
		p.link.cm.Fail(now, c.LocalQPN, errSuperseded)
	default:
		p.link.wake(now.Add(handoverPoll))
	}
}

// cancelHandover follows the end of a connection, and reports whether that
// leaves nothing to hand over.
func (p *peer) cancelHandover() bool {
	c := p.handover
	if c == nil || !c.closed && c != p.slots[0].target {
		return false
	}
	p.handover = nil
	return true
}

// forsaken reports whether c, our way to a Linux-style peer, has stalled and been
// silent since that peer last dialled. It has then most likely restarted, and
// the remaining retries would take seconds.
func (c *conn) forsaken(now roce.Time) bool {
	return c.qp.Stalled(now) >= forsakenAfter && slices.ContainsFunc(c.peer.conns, func(o *conn) bool {
		return o.ReceiveOnly && o.established && o.opened > c.heard
	})
}
