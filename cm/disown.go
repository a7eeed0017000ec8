package cm

import (
	"ipoibd/internal/mad"
	"ipoibd/internal/qpn"
	"ipoibd/roce"
)

// Disown reports that a peer sends to a QPN that is not in use, as it does when
// it still holds a connection to an earlier run. Soft-RoCE restarts its ACK
// timer with every message posted, so under steady traffic it would not notice.
//
// The IDs that a DREQ needs died with that run. But a CM that sees a new REQ for
// the GUID and QPN of one of its connections closes that as stale, so the engine
// sends one, for a service that nobody has. The QPN then sits out a time-wait,
// during which further calls do nothing.
func (e *Engine) Disown(now roce.Time, id Peer, local roce.QPN) {
	ours := qpn.HasPrefix(local, e.config.QPNPrefix) && qpn.IsUnicast(local)
	if _, taken := e.byQPN[local]; taken || !ours || e.shutdown {
		return
	}
	p := e.peerFor(id)
	if p == nil {
		return
	}
	defer e.settle(now, p)
	if !e.admit(now, p) {
		return
	}
	c := &conn{peer: p, localID: e.freeCommID(p), transaction: e.random.Uint64(), offeredMTU: e.config.ReceiveMTU}
	c.LocalQPN, c.PathMTU, c.prefix, c.timeout = local, roce.MinPathMTU, mad.PrefixRFC, cmTimeout
	e.send(p, e.newREQ(c))
	e.remember(now, p, remnant{localID: c.localID, localQPN: local, lane: uint8(qpn.Steer(local))})
}
