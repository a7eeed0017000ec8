package cm

import "ipoibd/roce"

// admit charges for a message that belongs to no connection. The source pays
// first, so that its excess takes nothing from the others.
func (e *Engine) admit(now roce.Time, p *peer) bool {
	return p.limit.Take(now, peerRate, 1) && e.limit.Take(now, totalRate, 1)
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
