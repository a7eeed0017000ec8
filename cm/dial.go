package cm

import (
	"math/bits"
	"time"

	"ipoibd/internal/mad"
	"ipoibd/internal/qpn"
	"ipoibd/roce"
)

// dialling is how attempts to reach a peer have gone since the last Disconnect.
type dialling struct {
	wanted    bool
	notBefore roce.Time
	// failures and refusals count since the last success, and set the back-off.
	failures, refusals uint8
	// ceiling is the path MTU that a REJ 26 asked for, or zero.
	ceiling roce.PathMTU
	// unserved has a bit for each service ID prefix that drew REJ 8.
	unserved mad.Prefix
	// rejected is set while REQs draw REJ 28, as they have since rejectedSince.
	rejected      bool
	rejectedSince roce.Time
}

// fill dials the empty lanes. If back-off forbids that, it returns when to try.
func (e *Engine) fill(now roce.Time, p *peer) roce.Time {
	if !p.wanted {
		return roce.Never
	}
	// Only an established connection shows that there is more than lane 0.
	lanes, held := 1, uint32(0)
	for _, c := range p.conns {
		if c.holdsLane() {
			held |= 1 << c.Lane
		}
		if c.state == established {
			lanes = max(lanes, c.Lanes)
		}
	}
	for empty := (uint32(1)<<lanes - 1) &^ held; empty != 0; empty &= empty - 1 {
		if now < p.notBefore || !e.dial(now, p, bits.TrailingZeros32(empty)) {
			return p.notBefore
		}
	}
	return roce.Never
}

func (e *Engine) dial(now roce.Time, p *peer, lane int) bool {
	c := e.newConn(now, p, lane)
	if c == nil {
		e.emit(Failed, &conn{peer: p}, errNoQPN)
		e.backOff(now, p)
		return false
	}
	c.Active, c.PeerQPN, c.prefix, c.transaction = true, p.qpn, p.prefix(), e.random.Uint64()
	c.AckTimeout, c.Retries = ackTimeout.Duration(), rcRetries
	c.PathMTU = p.maxMTU
	if p.ceiling != 0 {
		c.PathMTU = min(c.PathMTU, p.ceiling)
	}
	c.timeout, c.maxRetries = cmTimeout, cmRetries
	if p.linux {
		c.timeout = linuxCMTimeout
	}
	e.await(now, c, reqSent, e.newREQ(c))
	return true
}

func (e *Engine) receiveREP(now roce.Time, c *conn, rep *mad.REP) error {
	p := c.peer
	if c.state != reqSent {
		if c.state == established && c.Active {
			e.sendRTU(c)
		}
		return nil
	}
	if rep.LocalCommID == 0 || !qpn.IsUnicast(rep.QPN) {
		return ErrMalformed
	}
	theirs := mad.PrivateOf(rep)
	if reason, cause := e.judgeREP(now, c, rep, theirs); cause != nil {
		e.sendREJ(p, &mad.REJ{Header: rep.Reply(), Subject: mad.SubjectREP, Reason: reason})
		e.attemptFailed(now, c, cause)
		return nil
	}
	c.remoteID, c.remoteGUID = rep.LocalCommID, rep.GUID
	c.RemoteQPN, c.SendPSN, c.RNRRetries = rep.QPN, rep.StartingPSN, int(rep.RNRRetryCount)
	e.agree(c, theirs)
	e.sendRTU(c)
	e.emit(Opened, c, nil)
	e.establish(now, c)
	return nil
}

// judgeREP returns why a REP must be rejected, if it must.
func (e *Engine) judgeREP(now roce.Time, c *conn, rep *mad.REP, theirs mad.Private) (mad.Reason, error) {
	switch {
	case theirs.ReceiveMTU < minReceiveMTU:
		return mad.ReasonConsumer, errBadMTU
	case int(theirs.Extension.Lane) != c.Lane:
		return mad.ReasonUnsupported, errBadLane
	case e.stale(now, c.peer, rep.GUID, rep.QPN):
		return mad.ReasonStale, errStale
	}
	return 0, nil
}

// rejected handles the REJ of our REQ. Three reasons are steps in a
// negotiation rather than failures.
func (e *Engine) rejected(now roce.Time, c *conn, rej *mad.REJ) {
	p := c.peer
	if rej.Reason != mad.ReasonConsumer {
		p.rejected = false
	}
	switch {
	case rej.Reason == mad.ReasonServiceID:
		e.end(now, c, nil)
		e.serviceUnserved(now, c)
	case rej.Reason == mad.ReasonConsumer:
		e.end(now, c, nil)
		e.consumerRejected(now, c)
	case rej.Reason == mad.ReasonPathMTU && c.PathMTU > roce.MinPathMTU:
		e.end(now, c, nil)
		if p.ceiling = rej.PathMTU(); p.ceiling == 0 || p.ceiling >= c.PathMTU {
			p.ceiling = c.PathMTU / 2
		}
	default:
		e.attemptFailed(now, c, errRejected(rej.Reason))
	}
}

func (e *Engine) serviceUnserved(now roce.Time, c *conn) {
	p := c.peer
	if c.PeerQPN != p.qpn {
		return // the peer has moved since, so this says nothing of it
	}
	e.emit(Resolve, c, nil)
	p.unserved |= c.prefix
	p.linux = c.prefix == mad.PrefixRFC
	if p.unserved == mad.PrefixRFC|mad.PrefixLinux {
		p.unserved, p.linux = 0, false
		e.refuse(now, c, errNoService)
	}
}

func (e *Engine) consumerRejected(now roce.Time, c *conn) {
	p := c.peer
	if p.find((*conn).canSend) != nil {
		e.backOff(now, p) // it is plainly not refusing
		return
	}
	if !p.rejected {
		p.rejected, p.rejectedSince = true, now
	}
	verdict := p.rejectedSince.Add(refusalTime)
	if now >= verdict {
		e.refuse(now, c, errRefused)
		return
	}
	e.backOff(now, p)
	p.notBefore = min(p.notBefore, verdict)
}

func (e *Engine) refuse(now roce.Time, c *conn, cause error) {
	e.emit(Refused, c, cause)
	c.peer.notBefore = now.Add(e.doubling(&c.peer.refusals, minRefusedBackoff, maxRefusedBackoff))
}

func (e *Engine) attemptFailed(now roce.Time, c *conn, cause error) {
	e.end(now, c, nil)
	e.emit(Failed, c, cause)
	e.backOff(now, c.peer)
}

func (e *Engine) backOff(now roce.Time, p *peer) {
	p.notBefore = now.Add(e.doubling(&p.failures, minBackoff, maxBackoff))
}

// doubling returns the next wait of a back-off that has had so many rounds.
func (e *Engine) doubling(rounds *uint8, least, most time.Duration) time.Duration {
	d := least << *rounds
	if d < most {
		*rounds++
	}
	return e.jitter(min(d, most))
}

// jitter returns a time in the upper half of d.
func (e *Engine) jitter(d time.Duration) time.Duration {
	return d - time.Duration(e.random.Uint64()%uint64(d/2))
}
