package cm

import (
	"math/rand/v2"
	"slices"

	"ipoibd/internal/limit"
	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// Engine is the communication manager of one link. It is not safe for
// concurrent use.
type Engine struct {
	config   Config
	random   rand.PCG
	shutdown bool

	peers    map[Peer]*peer
	schedule schedule
	// byQPN holds every QPN in use. The value is nil during time-wait.
	byQPN map[roce.QPN]*conn
	lanes [mad.MaxLanes]laneUse
	limit limit.Bucket
	// nextSteer is the steer of the next peer's lane 0.
	nextSteer int

	mads     queue[outgoing]
	events   queue[Event]
	counters Counters
}

type outgoing struct {
	to   Peer
	data []byte
}

// New returns an engine that listens and knows no peer.
func New(config Config) *Engine {
	config.Lanes = min(max(config.Lanes, 1), mad.MaxLanes)
	e := &Engine{config: config, peers: map[Peer]*peer{}, byQPN: map[roce.QPN]*conn{}}
	e.random.Seed(config.Seed, uint64(config.Instance)<<32|uint64(config.QPN))
	for i := range e.lanes {
		e.lanes[i].nextSerial = uint16(e.random.Uint64())
	}
	return e
}

// Reconfigure changes what later connections are offered.
func (e *Engine) Reconfigure(receiveMTU int, class roce.TrafficClass, window int) {
	e.config.ReceiveMTU, e.config.Class, e.config.Window = receiveMTU, class, window
}

// Connect says that there is traffic for a peer with this UD QPN, on a path
// that carries at most maxMTU. It is cheap to repeat, and obeys back-off.
//
// Lanes are then kept filled until Disconnect, or until the peer disconnects in
// its turn. So after a Closed event, call it again if traffic is still waiting.
func (e *Engine) Connect(now roce.Time, id Peer, udQPN roce.QPN, maxMTU roce.PathMTU) {
	if e.config.Datagram || e.shutdown || maxMTU < roce.MinPathMTU {
		return
	}
	p := e.peerFor(id)
	if p == nil {
		return
	}
	p.maxMTU = maxMTU
	if p.wanted && p.qpn == udQPN {
		return
	}
	p.setQPN(udQPN)
	p.wanted, p.known = true, true
	e.settle(now, p)
}

// Confirm reports that data arrived on a connection, which stands in for its RTU.
func (e *Engine) Confirm(now roce.Time, local roce.QPN) {
	if c := e.byQPN[local]; c != nil && c.state == repSent {
		e.establish(now, c)
		e.settle(now, c.peer)
	}
}

// Fail reports that a connection's QP has died. The peer is told, and the lane
// is filled again.
func (e *Engine) Fail(now roce.Time, local roce.QPN, cause error) {
	c := e.byQPN[local]
	if c == nil || !c.open() {
		return
	}
	p := c.peer
	e.close(now, c, cause)
	if !c.ReceiveOnly {
		p.wanted = p.wanted || c.Extended && p.known
		e.backOff(now, p)
	}
	e.settle(now, p)
}

// Disconnect closes every connection to a peer and stops dialling it. It clears
// back-off and any path MTU that the peer asked for. Connect may follow at once.
func (e *Engine) Disconnect(now roce.Time, id Peer, cause error) {
	if p := e.peers[id]; p != nil {
		e.disconnect(now, p, cause)
		e.settle(now, p)
	}
}

// Forget is Disconnect, and drops what was learnt about the peer.
func (e *Engine) Forget(now roce.Time, id Peer) {
	if p := e.peers[id]; p != nil {
		e.disconnect(now, p, errForgotten)
		p.history = history{}
		e.settle(now, p)
	}
}

// Shutdown disconnects every peer and accepts nothing more.
func (e *Engine) Shutdown(now roce.Time) {
	e.shutdown = true
	for _, p := range slices.Clone(e.schedule) {
		e.disconnect(now, p, errShutdown)
		e.settle(now, p)
	}
}

// Quiet reports whether no connection is left, so that every DREQ has been
// answered or given up.
func (e *Engine) Quiet() bool {
	return !slices.ContainsFunc(e.schedule, func(p *peer) bool { return len(p.conns) > 0 })
}

// Deadline returns when Advance is next needed.
func (e *Engine) Deadline() roce.Time {
	if len(e.schedule) == 0 {
		return roce.Never
	}
	return e.schedule[0].deadline
}

// Advance fires the timers that are due.
func (e *Engine) Advance(now roce.Time) {
	for len(e.schedule) > 0 && e.Deadline() <= now && e.Deadline() != roce.Never {
		p := e.schedule[0]
		for _, c := range slices.Clone(p.conns) {
			if c.state != gone && c.deadline <= now {
				e.timeout(now, c)
			}
		}
		e.settle(now, p)
	}
}

// NextMAD returns the next message to send from QP1 to the peer's QP1.
func (e *Engine) NextMAD() (Peer, []byte, bool) {
	m, ok := e.mads.pop()
	return m.to, m.data, ok
}

// NextEvent returns the next event. None is ever dropped, so they must be drained.
func (e *Engine) NextEvent() (Event, bool) { return e.events.pop() }

func (e *Engine) disconnect(now roce.Time, p *peer, cause error) {
	for _, c := range slices.Clone(p.conns) {
		if c.state != dreqSent && c.state != gone {
			c.final = true
			e.close(now, c, cause)
		}
	}
	p.dialling = dialling{}
}

func (e *Engine) emit(kind EventKind, c *conn, cause error) {
	if cause != nil {
		c.peer.lastError = cause
	}
	e.events.push(Event{Kind: kind, Peer: c.peer.id, Conn: c.Conn, Err: cause})
}
