package cm

import (
	"slices"

	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// state is where a connection stands. Whatever the table leaves out is ignored.
//
//	State             Event                          Sends           Next
//	gone              a lane to fill                 REQ             reqSent
//	gone              an acceptable REQ              REP             repSent
//	gone              its REQ or REP again           REJ
//	reqSent           REP                            RTU             established
//	reqSent           an unusable REP                REJ             gone
//	reqSent           crossing lost; out of retries                  gone
//	reqSent           close                          REJ 4           gone
//	repSent           its REQ again                  REP
//	repSent           RTU; first data                                established
//	repSent           close; out of retries          DREQ            dreqSent
//	established       its REP again                  RTU
//	established       close                          DREQ            dreqSent
//	dreqSent          its REQ again                  REJ
//	dreqSent          DREP; out of retries                           gone
//	reqSent, repSent  first MRA: wait longer
//	any ...Sent       timeout                        the same again
//	any               REJ                                            gone
//	any               DREQ                           DREP            gone
//
// Whoever leaves a state in which the peer may think the connection established
// says so with a DREQ, and repeats it. That is why both ends come to agree.
type state uint8

const (
	// gone is also the state of a connection not yet begun. One that has ended
	// leaves a remnant in time-wait.
	gone state = iota
	reqSent
	repSent
	established
	dreqSent
)

type conn struct {
	Conn
	peer  *peer
	state state

	localID, remoteID mad.CommID
	remoteGUID        mad.GUID
	// transaction is the REQ's.
	transaction uint64
	prefix      mad.Prefix
	// offeredMTU is our Receive MTU as the peer was told it.
	offeredMTU int
	started    roce.Time
	// final is set if the connection is closed for good rather than to be replaced.
	final bool

	// pending is the message that awaits an answer.
	pending  mad.Message
	deadline roce.Time
	timeout  mad.Timeout
	// maxRetries binds every message, and retries is what pending has left.
	maxRetries, retries uint8
	acknowledged        bool // by an MRA
}

// open reports whether c has a QP.
func (c *conn) open() bool { return c.state == repSent || c.state == established }

// holdsLane reports whether c carries traffic to the peer, or is about to.
func (c *conn) holdsLane() bool { return (c.state == reqSent || c.open()) && !c.ReceiveOnly }

func (c *conn) canSend() bool { return c.state == established && !c.ReceiveOnly }

func (c *conn) incarnation() incarnation { return incarnation{c.PeerQPN, c.Extended, c.Instance} }

func (c *conn) header() mad.Header {
	return mad.Header{TransactionID: c.transaction, LocalCommID: c.localID, RemoteCommID: c.remoteID}
}

// newConn adds a connection with fresh numbers. It returns nil if no QPN is free.
func (e *Engine) newConn(now roce.Time, p *peer, lane int) *conn {
	qpn, ok := e.freeQPN(p, lane)
	if !ok {
		return nil
	}
	c := &conn{peer: p, localID: e.freeCommID(p), offeredMTU: e.config.ReceiveMTU, started: now}
	c.Lane, c.Lanes, c.LocalQPN = lane, 1, qpn
	c.ReceivePSN = roce.PSN(e.random.Uint64() & 0xffffff)
	e.byQPN[qpn] = c
	p.conns = append(p.conns, c)
	return c
}

// agree takes in what the peer's private data says.
func (e *Engine) agree(c *conn, theirs mad.Private) {
	c.MTU = int(min(int64(c.offeredMTU), int64(theirs.ReceiveMTU)))
	if x := theirs.Extension; x.Present() {
		c.Extended, c.Instance, c.Window = true, x.Instance, int(min(x.Window, 1<<30))
		c.Lanes = min(e.config.Lanes, int(x.Lanes))
	}
	c.Linux = c.prefix == mad.PrefixLinux && !c.Extended
	c.ReceiveOnly = c.Linux && !c.Active
}

func (e *Engine) enter(c *conn, s state) {
	e.tally(c, -1)
	c.state, c.pending, c.deadline = s, nil, roce.Never
	e.tally(c, +1)
}

// await sends m, and repeats it for as long as c stays in state s.
func (e *Engine) await(now roce.Time, c *conn, s state, m mad.Message) {
	e.enter(c, s)
	c.pending, c.retries, c.acknowledged = m, c.maxRetries, false
	c.deadline = now.Add(c.timeout.Duration())
	e.send(c.peer, m)
}

func (e *Engine) timeout(now roce.Time, c *conn) {
	switch {
	case c.retries > 0:
		c.retries--
		c.deadline = now.Add(c.timeout.Duration())
		e.counters.Resent++
		e.send(c.peer, c.pending)
	case c.state == reqSent:
		c.peer.rejected = false
		e.attemptFailed(now, c, errNoAnswer)
	case c.state == repSent:
		e.close(now, c, errNoRTU)
	default:
		e.end(now, c, nil)
	}
}

func (e *Engine) establish(now roce.Time, c *conn) {
	p := c.peer
	e.enter(c, established)
	e.supersede(now, c)
	p.setQPN(c.PeerQPN)
	p.known, p.linux = true, c.Linux
	c.SetupTime = now.Sub(c.started)
	e.counters.SetupTime.add(c.SetupTime)
	e.emit(Established, c, nil)
	if c.ReceiveOnly {
		return
	}
	// Both ends see to the remaining lanes, but the one that dialled goes first.
	p.dialling = dialling{wanted: p.wanted || c.Extended, ceiling: p.ceiling}
	if !c.Active && c.Lanes > 1 {
		p.notBefore = now.Add(e.jitter(courtesy))
	}
}

// close ends c from this side, and tells the peer.
func (e *Engine) close(now roce.Time, c *conn, cause error) {
	p := c.peer
	if c.state == reqSent {
		e.sendREJ(p, &mad.REJ{
			Header: c.header(), Subject: mad.SubjectOther,
			Reason: mad.ReasonTimeout, ARI: mad.GUIDARI(guidOf(p.id.Local)),
		})
		e.end(now, c, nil)
		return
	}
	e.emit(Closed, c, cause)
	// A DREQ that goes unanswered is the first thing to give way.
	closing := func(o *conn) bool { return o.state == dreqSent }
	if p.count(closing) >= maxClosingPerPeer {
		e.end(now, p.find(closing), nil)
	}
	e.await(now, c, dreqSent, e.newDREQ(c))
	if e.lanes[c.Lane].closing > maxClosingPerLane {
		e.end(now, c, nil)
	}
}

// end moves c to time-wait, and sends nothing.
func (e *Engine) end(now roce.Time, c *conn, cause error) {
	p := c.peer
	if c.open() {
		e.emit(Closed, c, cause)
	}
	e.enter(c, gone)
	i := slices.Index(p.conns, c)
	p.conns = slices.Delete(p.conns, i, i+1)
	delete(e.byQPN, c.LocalQPN)
	e.remember(now, p, remnant{
		localID: c.localID, remoteID: c.remoteID, transaction: c.transaction,
		localQPN: c.LocalQPN, remoteQPN: c.RemoteQPN, lane: uint8(c.Lane), reason: mad.ReasonStale,
	})
}
