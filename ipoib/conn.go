package ipoib

import (
	"slices"

	"ipoibd/cm"
	"ipoibd/internal/frame"
	"ipoibd/rc"
	"ipoibd/roce"
)

// conn joins a connection of the CM to the queue pair that carries it.
type conn struct {
	cm.Conn
	peer   *peer
	worker *Worker
	qp     *rc.QP
	path   roce.Path

	opened              roce.Time
	established, closed bool

	// The worker's.
	heard, used       roce.Time
	confirmed, failed bool      // the control plane has been told
	nextSuspicion     roce.Time // when it may next be told of a stall
	ready             bool      // in the worker's round
	deadline          roce.Time
	timerIndex        int // in the worker's timers, or -1
}

// mtu is the largest IP packet that c carries.
func (c *conn) mtu() int { return c.MTU - frame.HeaderLen }

// serveCM acts on what the engine has decided, and queues what it has to say.
func (l *link) serveCM(now roce.Time) {
	for e, ok := l.cm.NextEvent(); ok; e, ok = l.cm.NextEvent() {
		if p := l.peers[e.Peer]; p != nil {
			p.handleCM(now, &e)
		}
	}
	for {
		to, mad, ok := l.cm.NextMAD()
		if !ok {
			return
		}
		if e := l.device.gids[to.Index]; e != nil && e.gid() == to.Local {
			l.signal(datagram{from: l.qp1, qpn: roce.QP1, one: l.device.path(e, 0, to.Remote)}, mad)
		}
	}
}

func (p *peer) handleCM(now roce.Time, e *cm.Event) {
	c := p.link.device.conns[e.Conn.LocalQPN]
	switch e.Kind {
	case cm.Opened:
		p.open(now, e.Conn)
	case cm.Established:
		c.Conn, c.established, c.confirmed = e.Conn, true, true
		p.identifyBy(c)
		p.refused, p.refusal = p.refused && c.ReceiveOnly, pendingRefusal{}
		p.report(Event{Kind: Connected, Lane: c.Lane, MTU: c.mtu(), PathMTU: c.PathMTU})
		p.assignSlots()
		p.startHandover(now)
		p.flush(now)
	case cm.Closed:
		p.close(now, c, e.Err)
	case cm.Failed:
		p.doubted = now
		p.report(Event{Kind: ConnectFailed, Cause: e.Err})
	case cm.Refused:
		p.suspectRefusal(now, e.Err)
	case cm.Resolve:
		if len(p.overlays) > 0 {
			p.link.solicitAll(p.overlays[0])
		}
	}
}

func (p *peer) open(now roce.Time, agreed cm.Conn) {
	l, d := p.link, p.link.device
	c := &conn{
		Conn: agreed, peer: p, worker: d.workers[agreed.Lane%len(d.workers)],
		path: d.path(p.gid, agreed.Lane, p.key.Remote), opened: now, heard: p.heard, used: now, timerIndex: -1,
	}
	config := rc.Config{
		Path: c.path, PKey: l.config.PKey, LocalQPN: c.LocalQPN, RemoteQPN: c.RemoteQPN,
		SendPSN: c.SendPSN, ReceivePSN: c.ReceivePSN, PathMTU: c.PathMTU, MaxReceive: l.receiveMTU(),
		AckTimeout: c.AckTimeout, Retries: c.Retries, RNRRetries: c.RNRRetries,
		Selective: c.Extended, NeverRNR: c.Linux || c.RNRRetries == 0,
		Window: p.window(&agreed), MaxRate: d.config.MaxRate, DCQCN: d.config.DCQCN, Mark: markCE,
		Pool: c.worker.pool, Counters: &c.worker.tallies[l.index].rc,
	}
	config.Path.Class, config.CNPClass = d.connClasses()
	c.qp = rc.New(now, config)
	d.conns[c.LocalQPN], p.conns = c, append(p.conns, c)
}

// window is the smaller of the two ends' buffers, so that both arrive at the same one.
func (p *peer) window(c *cm.Conn) int {
	ours := p.link.device.config.Window
	if ours == 0 || c.Window == 0 {
		return max(ours, c.Window)
	}
	return min(ours, c.Window)
}

func markCE(message []byte) bool { return frame.MarkCE(message[frame.HeaderLen:]) }

func (p *peer) close(now roce.Time, c *conn, cause error) {
	l := p.link
	c.closed, p.heard = true, p.lastHeard()
	c.worker.timers.set(c, roce.Never)
	delete(l.device.conns, c.LocalQPN)
	p.conns = slices.DeleteFunc(p.conns, func(o *conn) bool { return o == c })
	p.assignSlots()
	if c.established {
		p.report(Event{Kind: Disconnected, Lane: c.Lane, Cause: cause})
	}
	resume := p.cancelHandover()
	// What was never sent can still go by another connection.
	for _, m := range c.qp.Close() {
		if l.running() && !p.removed {
			p.send(now, outbound{data: m.Data, flow: flow(m.Flow)})
		} else {
			l.drop(dropClosed)
		}
		c.worker.pool.Put(m)
	}
	if resume && !p.removed {
		p.flush(now)
	}
	if p.held.len() > 0 && !p.removed && p.wantsConnection() {
		l.cm.Connect(now, p.key, p.qpn, p.pathMTU())
	} else if c.established && len(p.conns) == 0 {
		// Connections are on demand: the next packet dials again.
		l.cm.Disconnect(now, p.key, cause)
	}
}

// reconnect ends p's connections, and dials again if packets are waiting.
func (p *peer) reconnect(now roce.Time, cause error) {
	p.link.cm.Disconnect(now, p.key, cause)
	p.link.serveCM(now)
	p.flush(now)
}
