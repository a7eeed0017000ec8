package cm

import (
	"slices"

	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/mad"
	"ipoibd/roce"
)

// Engine is the communication manager of one link. It is not safe for
// concurrent use.
type Engine struct {
	config   *Config
	peers    peerTable
	machine  *machine
	dialer   dialer
	listener listener
}

// New returns an engine that listens and knows no peer.
func New(config Config) *Engine {
	config.Slots = min(max(config.Slots, 1), mad.MaxSlots)
	if config.Overload == nil {
		config.Overload = new(overload.Detector)
	}
	m := newMachine(&config)
	return &Engine{
		config:   &config,
		peers:    newPeerTable(config.Workers),
		machine:  m,
		dialer:   dialer{m},
		listener: listener{m: m},
	}
}

// Reconfigure changes what later connections are offered.
func (e *Engine) Reconfigure(receiveMTU int, class roce.TrafficClass, window int) {
	e.config.ReceiveMTU = receiveMTU
	e.config.Class = class
	e.config.Window = window
}

// Connect asks for connections to a peer that has this UD QPN, over a path whose
// MTU is at most maxMTU. It is cheap to repeat, and obeys back-off.
//
// The engine then keeps all slots filled until either end disconnects. After a
// Closed event, call Connect again if traffic is still waiting.
func (e *Engine) Connect(now roce.Time, id roce.GIDPair, udQPN roce.QPN, maxMTU roce.PathMTU) {
	if e.config.Datagram || e.listener.shuttingDown || maxMTU < roce.MinPathMTU {
		return
	}
	p := e.findOrAddPeer(now, id)
	if p == nil {
		return
	}
	p.maxMTU = maxMTU
	if p.wanted && p.qpn == udQPN {
		return
	}
	p.setQPN(udQPN)
	p.wanted = true
	p.known = true
	e.update(now, p)
}

// Confirm reports that data arrived on a connection. That has the same effect as its RTU.
func (e *Engine) Confirm(now roce.Time, local roce.QPN) {
	if c := e.machine.qpns.conn(local); c != nil && c.state == repSent {
		e.machine.establish(now, c)
		e.update(now, c.peer)
	}
}

// Fail reports that a connection's QP has failed. The engine tells the peer, and
// fills the slot again.
func (e *Engine) Fail(now roce.Time, local roce.QPN, cause error) {
	c := e.machine.qpns.conn(local)
	if c == nil || !c.open() {
		return
	}
	p := c.peer
	e.machine.close(now, c, cause)
	if !c.ReceiveOnly {
		p.wanted = p.wanted || c.Extended && p.known
		e.machine.backOff(now, p)
	}
	e.update(now, p)
}

// Disconnect closes every connection to a peer and stops dialing it. It clears
// back-off and any path MTU that the peer asked for. Connect may follow at once.
func (e *Engine) Disconnect(now roce.Time, id roce.GIDPair, cause error) {
	if p := e.peers.find(id); p != nil {
		e.machine.disconnect(now, p, cause)
		e.update(now, p)
	}
}

// Forget disconnects a peer, and also discards all that is known about it.
func (e *Engine) Forget(now roce.Time, id roce.GIDPair) {
	if p := e.peers.find(id); p != nil {
		e.machine.disconnect(now, p, errForgotten)
		p.history = history{}
		e.update(now, p)
	}
}

// CloseOrphan makes a peer close its connection to a local QPN that is not in use.
// A peer has such a connection after this host has restarted. Further calls for
// the same QPN do nothing until its time-wait is over.
func (e *Engine) CloseOrphan(now roce.Time, id roce.GIDPair, local roce.QPN) {
	ours := mad.QPNHasPrefix(local, e.config.QPNPrefix) && local.IsUnicast()
	if !ours || e.machine.qpns.taken(local) || e.listener.shuttingDown {
		return
	}
	if p := e.peers.findOrAdd(id); p != nil {
		admitted := e.listener.limiter.admit(now, &p.buckets)
		if admitted {
			e.dialer.closeOrphan(now, p, local)
		}
		e.update(now, p)
	}
}

// Shutdown disconnects every peer and accepts nothing more.
func (e *Engine) Shutdown(now roce.Time) {
	e.listener.shuttingDown = true
	for _, p := range slices.Clone(e.peers.all()) {
		e.machine.disconnect(now, p, errShutdown)
		e.update(now, p)
	}
}

// Idle reports whether no connection is left, which means that every DREQ has been
// answered or has timed out.
func (e *Engine) Idle() bool {
	return !slices.ContainsFunc(e.peers.all(), func(p *peer) bool { return len(p.conns) > 0 })
}

// Deadline returns when Advance is next needed.
func (e *Engine) Deadline() roce.Time { return e.peers.deadline() }

// Advance fires the timers that are due.
func (e *Engine) Advance(now roce.Time) {
	for p := e.peers.due(now); p != nil; p = e.peers.due(now) {
		e.machine.advance(now, p)
		e.update(now, p)
	}
}

// NextMAD returns the next message to send from QP1 to the peer's QP1.
func (e *Engine) NextMAD() (roce.GIDPair, []byte, bool) {
	m, ok := drain(&e.machine.out.mads)
	return m.to, m.data, ok
}

// NextEvent returns the next event. None is ever dropped, so they must be drained.
func (e *Engine) NextEvent() (Event, bool) { return drain(&e.machine.out.events) }

// findOrAddPeer returns the peer for a connection that is about to be made. If the
// table is full, it evicts a peer that is not known. It returns nil if all are known.
func (e *Engine) findOrAddPeer(now roce.Time, id roce.GIDPair) *peer {
	if p := e.peers.findOrAdd(id); p != nil {
		return p
	}
	if victim := e.peers.anyUnknown(e.machine.rng.Uint64()); victim != nil {
		e.machine.evict(now, victim)
		e.peers.remove(victim)
	}
	return e.peers.findOrAdd(id)
}

// update must follow every operation on a peer. It ends old time-waits, dials
// empty slots, and then sets the peer's deadline or removes the peer.
func (e *Engine) update(now roce.Time, p *peer) {
	e.machine.expireTimeWaits(now, p)
	deadline := min(e.dialer.fillSlots(now, p), p.timeWaits.deadline())
	for _, c := range p.conns {
		deadline = min(deadline, c.deadline)
	}
	if !p.known && len(p.conns) == 0 && deadline == roce.Never {
		// Removing the peer before its buckets have refilled would reset its rate limit.
		deadline = p.buckets.fullAt()
		if deadline <= now {
			e.peers.remove(p)
			return
		}
	}
	e.peers.reschedule(p, deadline)
}
