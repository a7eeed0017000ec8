package cm

import (
	"ipoibd/internal/mad"
	"ipoibd/internal/qpn"
	"ipoibd/roce"
)

func (e *Engine) receiveREQ(now roce.Time, p *peer, req *mad.REQ, maxMTU roce.PathMTU) error {
	if req.LocalCommID == 0 || !qpn.IsUnicast(req.QPN) {
		return ErrMalformed
	}
	c := p.byRemoteID(req.GUID, req.LocalCommID)
	if c != nil && c.open() {
		if c.state == repSent {
			e.send(p, c.pending)
		}
		return nil
	}
	if !e.admit(now, p) {
		return ErrRate
	}
	if c != nil && c.transaction == req.TransactionID {
		e.rejectREQ(p, req, mad.ReasonStale)
		return nil
	}
	if r := p.remnantOf(req); r != nil {
		e.rejectREQ(p, req, r.reason)
		return nil
	}
	theirs := mad.PrivateOf(req)
	reason, err := e.judgeREQ(p, req, theirs, maxMTU)
	if reason == 0 && e.stale(now, p, req.GUID, req.QPN) {
		reason = mad.ReasonStale
	}
	if reason == mad.ReasonPathMTU {
		e.rejectREQ(p, req, reason, mad.PathMTUARI(maxMTU)...)
		return nil
	}
	if reason != 0 {
		e.rejectREQ(p, req, reason)
		return err
	}
	if !e.yieldTo(now, p, req, theirs) {
		return nil
	}
	return e.accept(now, p, req, theirs)
}

// judgeREQ returns why a REQ is unacceptable whatever else is going on, or zero.
func (e *Engine) judgeREQ(p *peer, req *mad.REQ, theirs mad.Private, maxMTU roce.PathMTU) (mad.Reason, error) {
	_, target, ok := req.ServiceID.IPoIB()
	lane := int(theirs.Extension.Lane)
	switch {
	case !ok || target != e.config.QPN || e.config.Datagram:
		return mad.ReasonServiceID, nil
	case req.LocalGID != p.id.Remote || req.RemoteGID != p.id.Local:
		return mad.ReasonGID, ErrSource
	case !req.PKey.Matches(e.config.PKey):
		return mad.ReasonGID, nil // as Linux, for which the P_Key is part of the path
	case req.Transport != mad.TransportRC:
		return mad.ReasonTransport, nil
	case e.shutdown:
		return mad.ReasonNoResources, nil
	case req.PathMTU == 0 || req.PathMTU > maxMTU:
		return mad.ReasonPathMTU, nil
	case theirs.ReceiveMTU < minReceiveMTU || !qpn.IsUnicast(theirs.QPN):
		return mad.ReasonConsumer, nil
	case lane >= e.config.Lanes:
		return mad.ReasonUnsupported, nil
	case e.lanes[lane].halfOpen >= maxHalfOpenPerLane:
		return mad.ReasonNoResources, ErrLimit
	}
	return 0, nil
}

func (e *Engine) accept(now roce.Time, p *peer, req *mad.REQ, theirs mad.Private) error {
	c := e.newConn(now, p, int(theirs.Extension.Lane))
	if c == nil {
		e.rejectREQ(p, req, mad.ReasonNoResources)
		return ErrLimit
	}
	c.remoteID, c.remoteGUID, c.transaction = req.LocalCommID, req.GUID, req.TransactionID
	c.prefix, _, _ = req.ServiceID.IPoIB()
	c.RemoteQPN, c.PeerQPN, c.SendPSN, c.PathMTU = req.QPN, theirs.QPN, req.StartingPSN, req.PathMTU
	c.Retries, c.RNRRetries = int(req.RetryCount), int(req.RNRRetryCount)
	c.AckTimeout = min(max(req.AckTimeout, minAckTimeout), maxAckTimeout).Duration()
	if req.AckTimeout == 0 { // "never" would leave a lost tail unrepaired
		c.AckTimeout = ackTimeout.Duration()
	}
	c.timeout, c.maxRetries = min(max(req.LocalCMTimeout, minCMTimeout), maxCMTimeout), req.MaxCMRetries
	e.agree(c, theirs)
	e.makeRoom(now, c)
	e.await(now, c, repSent, e.newREP(c))
	e.emit(Opened, c, nil)

	// A peer that dials is not refusing.
	if p.refusals > 0 {
		p.notBefore = now
	}
	p.rejected, p.refusals = false, 0
	return nil
}

func (e *Engine) rejectREQ(p *peer, req *mad.REQ, reason mad.Reason, ari ...byte) {
	e.sendREJ(p, &mad.REJ{Header: req.Reply(), Subject: mad.SubjectREQ, Reason: reason, ARI: ari})
}

// stale reports whether a new REQ or REP names the QP of a connection that is
// still open. A plain peer has then forgotten that connection, so it is closed.
// Between ipoibds only a confirmed connection may disturb another.
func (e *Engine) stale(now roce.Time, p *peer, guid mad.GUID, remote roce.QPN) bool {
	old := p.find(func(c *conn) bool { return c.open() && c.remoteGUID == guid && c.RemoteQPN == remote })
	if old != nil && !old.Extended {
		e.close(now, old, errStale)
	}
	return old != nil
}
