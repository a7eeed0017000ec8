package cm

import (
	"slices"

	"ipoibd/roce"
)

// competes reports whether c and o draw on the same allowance: a lane, or what
// a plain peer may hold.
func (c *conn) competes(o *conn) bool { return o != c && o.Lane == c.Lane && o.Extended == c.Extended }

func (c *conn) allowance() int {
	if c.Extended {
		return 1
	}
	return maxPlain
}

// makeRoom closes an older attempt that c, about to be answered, would exceed
// the allowance with. It leaves alone what is established: a REQ may be a late
// copy, and proves nothing until it is confirmed.
func (e *Engine) makeRoom(now roce.Time, c *conn) {
	rival := func(o *conn) bool { return o.state == repSent && c.competes(o) }
	if c.peer.count(rival) >= c.allowance() {
		e.close(now, c.peer.find(rival), errReplaced)
	}
}

// supersede closes whatever c, just confirmed, shows to be obsolete.
func (e *Engine) supersede(now roce.Time, c *conn) {
	p := c.peer
	restarted := p.confirmed != incarnation{} && p.confirmed != c.incarnation()
	p.confirmed = c.incarnation()
	if restarted {
		p.ceiling = 0
	}
	for _, o := range slices.Clone(p.conns) {
		// A REQ that is still out may yet get the old instance's REP.
		if o.state == reqSent && restarted || o.open() && o.incarnation() != p.confirmed {
			e.close(now, o, errRestarted)
		}
	}

	rival := func(o *conn) bool { return o.state == established && c.competes(o) }
	if p.count(rival) < c.allowance() {
		return
	}
	// Linux's connections must not push out the only one that we can send on.
	oldest := p.find(func(o *conn) bool { return rival(o) && o.ReceiveOnly })
	if oldest == nil {
		oldest = p.find(rival)
	}
	e.close(now, oldest, errReplaced)
}
