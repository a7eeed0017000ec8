package cm

import (
	"slices"

	"ipoibd/internal/wire/mad"
	"ipoibd/roce"
)

// state is the state of a connection. Events that the table does not list are ignored.
//
//	State             Event                          Sends           Next
//	idle              a slot to fill                 REQ             reqSent
//	idle              an acceptable REQ              REP             repSent
//	idle              its REQ or REP again           REJ
//	reqSent           REP                            RTU             established
//	reqSent           an unusable REP                REJ             idle
//	reqSent           crossing lost; out of retries                  idle
//	reqSent           close                          REJ 4           idle
//	repSent           its REQ again                  REP
//	repSent           RTU; first data                                established
//	repSent           close; out of retries          DREQ            dreqSent
//	established       its REP again                  RTU
//	established       close                          DREQ            dreqSent
//	dreqSent          its REQ again                  REJ
//	dreqSent          DREP; out of retries                           idle
//	reqSent, repSent  first MRA: wait longer
//	any ...Sent       timeout                        the same again
//	any               REJ                                            idle
//	any               DREQ                           DREP            idle
//
// An end that closes a connection which the peer may consider established sends a
// DREQ, and repeats it until it is answered. This is why both ends come to agree.
type state uint8

const (
	// idle is the state before a connection starts and after it ends. One that has
	// ended leaves a timeWaitEntry.
	idle state = iota
	reqSent
	repSent
	established
	dreqSent
)

// machine makes every change of state, together with the messages, events and
// counts that belong to it. The dialer and the listener decide whether to start
// a connection.
type machine struct {
	config *Config
	rng    rng
	out    outbox
	qpns   qpnTable
	slots  [mad.MaxSlots]slotLoad
}

// slotLoad counts the connections and time-waits of one slot number, over all peers.
type slotLoad struct{ halfOpen, closing, timeWaits int }

func newMachine(config *Config) *machine {
	m := &machine{config: config, out: outbox{config: config}}
	m.rng.Seed(config.Seed, uint64(config.Instance)<<32|uint64(config.QPN))
	m.qpns = newQPNTable(config.QPNPrefix, config.QPN, &m.rng)
	return m
}

// newConn adds a connection with a new ID, QPN and PSN. It returns nil if no QPN is free.
func (m *machine) newConn(now roce.Time, p *peer, slot int) *conn {
	local, ok := m.qpns.pick(slot, p.steer+slot)
	if !ok {
		return nil
	}
	c := &conn{peer: p, localID: p.freeCommID(&m.rng), offeredMTU: m.config.ReceiveMTU, started: now}
	c.Slot = slot
	c.Slots = 1
	c.LocalQPN = local
	c.ReceivePSN = roce.PSN(m.rng.Uint64() & 0xffffff)
	m.qpns.take(local, c)
	p.conns = append(p.conns, c)
	return c
}

func (m *machine) enter(c *conn, s state) {
	m.countState(c, -1)
	c.state = s
	c.pending = nil
	c.deadline = roce.Never
	m.countState(c, +1)
}

// countState adds n to the slot's count of connections in c's state.
func (m *machine) countState(c *conn, n int) {
	switch c.state {
	case repSent:
		m.slots[c.Slot].halfOpen += n
	case dreqSent:
		m.slots[c.Slot].closing += n
	default:
	}
}

// sendRequest moves c to state s, and sends a request. The request is resent on
// each timeout for as long as c stays in that state.
func (m *machine) sendRequest(now roce.Time, c *conn, s state, request mad.Message) {
	m.enter(c, s)
	c.pending = request
	c.retries = c.maxRetries
	c.receivedMRA = false
	c.deadline = m.resendAt(now, c)
	m.out.send(c.peer, request)
}

// resendAt returns when a request that is sent now counts as unanswered.
func (m *machine) resendAt(now roce.Time, c *conn) roce.Time {
	return now.Add(max(c.timeout.Duration(), m.config.Overload.WaitFor(now, c.peer.id.Remote)))
}

// advance fires the timers of a peer's connections.
func (m *machine) advance(now roce.Time, p *peer) {
	for _, c := range slices.Clone(p.conns) {
		if c.state != idle && c.deadline <= now {
			m.timeout(now, c)
		}
	}
}

func (m *machine) timeout(now roce.Time, c *conn) {
	switch {
	case c.retries > 0:
		c.retries--
		c.deadline = m.resendAt(now, c)
		m.out.counters.Resent++
		m.out.send(c.peer, c.pending)
	case c.state == reqSent:
		c.peer.rejected = false
		m.attemptFailed(now, c, errNoAnswer)
	case c.state == repSent:
		m.close(now, c, errNoRTU)
	default:
		m.end(now, c, nil)
	}
}

func (m *machine) establish(now roce.Time, c *conn) {
	p := c.peer
	m.config.Overload.Answered(now, p.id.Remote, now.Sub(c.started))
	m.enter(c, established)
	m.closeSuperseded(now, c)
	p.setQPN(c.PeerQPN)
	p.known = true
	p.linux = c.Linux
	c.SetupTime = now.Sub(c.started)
	m.out.counters.SetupTime.add(c.SetupTime)
	m.out.emit(Established, c, nil)
	if c.ReceiveOnly {
		return
	}
	// Either end may fill the remaining slots. The passive end waits, to avoid crossings.
	p.dialState = dialState{wanted: p.wanted || c.Extended, mtuLimit: p.mtuLimit}
	if !c.Active && c.Slots > 1 {
		p.notBefore = now.Add(m.rng.jitter(refillDelay))
	}
}

// receiveREJ handles a REJ in any state but reqSent, which the dialer handles.
func (m *machine) receiveREJ(now roce.Time, c *conn, rej *mad.REJ) {
	if c.holdsSlot() {
		m.backOff(now, c.peer)
	}
	m.end(now, c, errRejected(rej.Reason))
}

func (m *machine) receiveDREQ(now roce.Time, c *conn, dreq *mad.DREQ) error {
	if dreq.RemoteQPN != c.LocalQPN {
		return ErrUnknown
	}
	p := c.peer
	m.out.sendDREP(p, &dreq.Header)
	if c.state == reqSent { // The DREQ has overtaken the REP.
		m.attemptFailed(now, c, errPeerClosed)
		return nil
	}
	heldSlot, couldSend := c.holdsSlot(), c.canSend()
	m.end(now, c, errPeerClosed)
	if heldSlot {
		m.backOff(now, p)
	}
	if !couldSend {
		return nil
	}
	switch {
	case c.Extended && !mad.PrivateOf(dreq).Extension.Final:
		// The peer intends to refill the slot itself.
		p.notBefore = now.Add(m.rng.jitter(refillDelay))
	case c.Extended || p.find((*conn).holdsSlot) == nil:
		// Dialing again without traffic would defeat the peer's idle timeout.
		p.wanted = false
		p.mtuLimit = 0
	}
	return nil
}

// close ends c from this side, and tells the peer.
func (m *machine) close(now roce.Time, c *conn, cause error) {
	p := c.peer
	if c.state == reqSent {
		m.out.sendREJ(p, &mad.REJ{
			Header: c.header(), Subject: mad.SubjectOther,
			Reason: mad.ReasonTimeout, ARI: mad.GUIDARI(guidOf(p.id.Local)),
		})
		m.end(now, c, nil)
		return
	}
	m.out.emit(Closed, c, cause)
	// The DREQ is always sent once. If too many connections are closing, one of them
	// is ended early, so that its DREQ is not resent.
	closing := func(o *conn) bool { return o.state == dreqSent }
	if p.count(closing) >= maxClosingPerPeer {
		m.end(now, p.find(closing), nil)
	}
	m.sendRequest(now, c, dreqSent, m.out.newDREQ(c, m.rng.Uint64()))
	if m.slots[c.Slot].closing > maxClosingPerSlot {
		m.end(now, c, nil)
	}
}

// end moves c to time-wait, and sends nothing.
func (m *machine) end(now roce.Time, c *conn, cause error) {
	p := c.peer
	if c.open() {
		m.out.emit(Closed, c, cause)
	}
	m.enter(c, idle)
	i := slices.Index(p.conns, c)
	p.conns = slices.Delete(p.conns, i, i+1)
	m.qpns.free(c.LocalQPN)
	m.startTimeWait(now, p, timeWaitEntry{
		localID: c.localID, remoteID: c.remoteID, transaction: c.transaction,
		localQPN: c.LocalQPN, remoteQPN: c.RemoteQPN, slot: uint8(c.Slot), reason: mad.ReasonStale,
	})
}

func (m *machine) attemptFailed(now roce.Time, c *conn, cause error) {
	m.end(now, c, nil)
	m.out.emit(Failed, c, cause)
	m.backOff(now, c.peer)
}

func (m *machine) backOff(now roce.Time, p *peer) { p.backOff(now, &m.rng) }
