package cm

import (
	"time"

	"ipoibd/roce"
)

type rate struct{ perSecond, burst int }

// limiter is a token bucket, kept as the time at which it is full again.
type limiter struct{ full roce.Time }

func (l *limiter) allow(now roce.Time, r rate) bool {
	cost := time.Second / time.Duration(r.perSecond)
	full := max(l.full, now).Add(cost)
	if full.Sub(now) > cost*time.Duration(r.burst) {
		return false
	}
	l.full = full
	return true
}

// admit charges for a message that belongs to no connection. The source pays
// first, so that its excess takes nothing from the others.
func (e *Engine) admit(now roce.Time, p *peer) bool {
	return p.limit.allow(now, peerRate) && e.limit.allow(now, totalRate)
}

// laneUse counts what one lane number holds, over all peers.
type laneUse struct {
	halfOpen, closing, waiting int
	nextSerial                 uint16
}

// tally adds n to the count that c's state belongs to.
func (e *Engine) tally(c *conn, n int) {
	switch c.state {
	case repSent:
		e.lanes[c.Lane].halfOpen += n
	case dreqSent:
		e.lanes[c.Lane].closing += n
	default:
	}
}
