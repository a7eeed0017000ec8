package cm

import (
	"slices"

	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// Receive takes a datagram that came to QP1 from a peer, which may ask for a
// path MTU up to maxMTU. An error is one of this package's, and says why the
// datagram was dropped.
func (e *Engine) Receive(now roce.Time, from Peer, maxMTU roce.PathMTU, datagram []byte) error {
	m, err := mad.Parse(datagram)
	if err != nil {
		return ErrMalformed
	}
	e.counters.Received.add(m.Attribute())
	if rej, ok := m.(*mad.REJ); ok {
		e.counters.RejectsReceived.add(rej.Reason)
	}
	p := e.peerFor(from)
	if p == nil {
		return ErrLimit
	}
	defer e.settle(now, p)

	if req, ok := m.(*mad.REQ); ok {
		maxMTU = max(maxMTU, roce.MinPathMTU)
		if !p.wanted || maxMTU < p.maxMTU { // accepting more is no reason to dial with more
			p.maxMTU = maxMTU
		}
		return e.receiveREQ(now, p, req, maxMTU)
	}
	c := p.addressee(m)
	if c == nil {
		return e.receiveStray(now, p, m)
	}
	switch m := m.(type) {
	case *mad.REP:
		return e.receiveREP(now, c, m)
	case *mad.RTU:
		if c.state == repSent {
			e.establish(now, c)
		}
	case *mad.MRA:
		c.receiveMRA(now, m)
	case *mad.REJ:
		e.receiveREJ(now, c, m)
	case *mad.DREQ:
		return e.receiveDREQ(now, c, m)
	case *mad.DREP:
		if c.state == dreqSent {
			e.end(now, c, nil)
		}
	}
	return nil
}

// addressee returns the connection that m names, or nil. It takes both IDs to
// name one, as soon as both are known.
func (p *peer) addressee(m mad.Message) *conn {
	h := m.Head()
	if rej, ok := m.(*mad.REJ); ok && h.RemoteCommID == 0 && rej.Reason == mad.ReasonTimeout {
		return p.byRemoteID(rej.GUID(), h.LocalCommID) // withdrawn before our REP arrived
	}
	c := p.byLocalID(h.RemoteCommID)
	if c == nil || c.state != reqSent && c.remoteID != h.LocalCommID {
		return nil
	}
	return c
}

func (p *peer) byLocalID(id mad.CommID) *conn {
	return p.find(func(c *conn) bool { return c.localID == id })
}

// byRemoteID returns the newest connection that the peer dialled under this ID.
func (p *peer) byRemoteID(guid mad.GUID, id mad.CommID) *conn {
	for _, c := range slices.Backward(p.conns) {
		if !c.Active && c.remoteID == id && c.remoteGUID == guid {
			return c
		}
	}
	return nil
}

// receiveStray answers a message for a connection that is not held, so that its
// sender lets go too.
func (e *Engine) receiveStray(now roce.Time, p *peer, m mad.Message) error {
	if !e.admit(now, p) {
		return ErrRate
	}
	h := m.Head()
	recent := p.inTimeWait(h.RemoteCommID)
	switch m.Attribute() {
	case mad.AttrREP:
		reason := mad.ReasonCommID
		if recent {
			reason = mad.ReasonConsumer
		}
		e.sendREJ(p, &mad.REJ{Header: h.Reply(), Subject: mad.SubjectREP, Reason: reason})
	case mad.AttrDREQ:
		e.sendDREP(p, h)
	default:
		if !recent {
			return ErrUnknown
		}
	}
	return nil
}

func (c *conn) receiveMRA(now roce.Time, mra *mad.MRA) {
	awaited := c.state == reqSent && mra.Subject == mad.SubjectREQ || c.state == repSent && mra.Subject == mad.SubjectREP
	if awaited && !c.acknowledged {
		c.acknowledged = true
		c.deadline = now.Add(min(mra.ServiceTimeout, maxServiceTimeout).Duration() + c.timeout.Duration())
	}
}

func (e *Engine) receiveREJ(now roce.Time, c *conn, rej *mad.REJ) {
	if c.state == reqSent {
		e.rejected(now, c, rej)
		return
	}
	if c.holdsLane() {
		e.backOff(now, c.peer)
	}
	e.end(now, c, errRejected(rej.Reason))
}

func (e *Engine) receiveDREQ(now roce.Time, c *conn, dreq *mad.DREQ) error {
	if dreq.RemoteQPN != c.LocalQPN {
		return ErrUnknown
	}
	p := c.peer
	e.sendDREP(p, &dreq.Header)
	if c.state == reqSent { // the DREQ overtook the REP
		e.attemptFailed(now, c, errPeerClosed)
		return nil
	}
	held, sending := c.holdsLane(), c.canSend()
	e.end(now, c, errPeerClosed)
	if held {
		e.backOff(now, p)
	}
	switch {
	case !sending:
	case c.Extended && !mad.PrivateOf(dreq).Extension.Final:
		p.notBefore = now.Add(e.jitter(courtesy)) // it means to refill the lane itself
	case c.Extended || p.find((*conn).holdsLane) == nil:
		// Redialling without traffic would undo the peer's idle timeout.
		p.wanted, p.ceiling = false, 0
	}
	return nil
}
