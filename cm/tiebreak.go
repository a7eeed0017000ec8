package cm

import (
	"bytes"
	"cmp"

	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// yieldTo applies RFC 4755, section 3.3, within a lane, and reports whether req
// is to be accepted. If it crosses a REQ of ours, the one from the larger link
// address survives: either req is rejected here, or ours is abandoned.
func (e *Engine) yieldTo(now roce.Time, p *peer, req *mad.REQ, theirs mad.Private) bool {
	if prefix, _, _ := req.ServiceID.IPoIB(); prefix == mad.PrefixLinux && !theirs.Extension.Present() {
		return true // Linux needs both connections
	}
	lane := theirs.Extension.Lane
	ours := p.find(func(c *conn) bool { return c.state == reqSent && c.Lane == int(lane) })
	switch {
	case ours == nil:
		if p.rejected && p.refusals == 0 { // the winner's REJ overtook its REQ
			e.crossingLost(p)
		}
		return true
	case ours.PeerQPN != theirs.QPN: // no crossing: we dialled an address that it has left
		e.close(now, ours, nil)
		return true
	case compareAddresses(e.config.QPN, p.id.Local, theirs.QPN, p.id.Remote) < 0:
		// Waiting for the REJ would not do. If ours was merely slow, the peer
		// will see no crossing and accept it.
		e.end(now, ours, nil)
		e.crossingLost(p)
		return true
	}
	p.crossingsWon++
	e.counters.CrossingsWon++
	e.rejectREQ(p, req, mad.ReasonConsumer)
	e.remember(now, p, remnant{
		remoteID: req.LocalCommID, transaction: req.TransactionID, remoteQPN: req.QPN,
		lane: lane, reason: mad.ReasonConsumer,
	})
	return false
}

func (e *Engine) crossingLost(p *peer) {
	p.crossingsLost++
	e.counters.CrossingsLost++
}

// compareAddresses orders two 20-byte link addresses with their flags zeroed.
func compareAddresses(qpnA roce.QPN, gidA roce.GID, qpnB roce.QPN, gidB roce.GID) int {
	return cmp.Or(cmp.Compare(qpnA, qpnB), bytes.Compare(gidA[:], gidB[:]))
}
