package host

import (
	"slices"

	"ipoibd/cm"
	"ipoibd/internal/sched/limit"
	"ipoibd/internal/sched/timer"
	"ipoibd/internal/wire/frame"
	"ipoibd/ipoib/internal/forward"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

// maxHostsPerAdvance bounds one call of Advance, so that the worker that makes it
// soon returns to its packets.
const maxHostsPerAdvance = 64

// Table holds the hosts of one link. It is not safe for concurrent use.
type Table struct {
	config cm.Config
	engine *cm.Engine
	view   *gid.View
	up     bool
	now    roce.Time // of the latest operation

	hosts  directory
	conns  map[roce.QPN]*Conn
	timers timer.Heap[*host]
	out    tableOutput

	// Each of these is limited to stallProbeRate.
	stallProbes, portChecks limit.Bucket
}

// NewTable returns a table with no hosts, whose interface is down. The configuration must
// have an overload detector, which the paths share with the engine.
func NewTable(config cm.Config) *Table {
	t := &Table{config: config, engine: cm.New(config), view: gid.NewView(nil, nil, gid.Rules{}), conns: map[roce.QPN]*Conn{}}
	t.hosts = newDirectory(t.engine, config.Overload, &t.out)
	return t
}

// SetView applies a change in the link's GIDs, or in who is allowed. A new path to a
// named member is sent a hello. It reports whether there are new paths to other listed
// peers, which may hold this host's addresses, so that the caller should announce those.
func (t *Table) SetView(now roce.Time, view *gid.View) (added bool) {
	t.view = view
	t.out.recipientsStale = true
	for _, h := range slices.Clone(t.hosts.list) {
		for _, p := range slices.Clone(h.paths.all) {
			t.applyView(now, h, p)
		}
	}
	t.hosts.regroup(view.Members())
	for _, peer := range view.Members().Underlay() {
		remote := roce.GIDOf(peer)
		for _, e := range view.Entries() {
			key := roce.GIDPair{Index: e.Index, Local: e.GID(), Remote: remote}
			if t.hosts.byKey[key] != nil || !view.IsSourceFor(e, remote) {
				continue
			}
			h, p := t.hosts.editOrAdd(now, view, key)
			switch {
			case h == nil:
			case h.member == "":
				added = true
			case t.up:
				h.prober.sendPadded(view, p, 0)
			}
		}
	}
	t.flush(now)
	return added
}

// applyView updates or removes one path after the view has changed.
func (t *Table) applyView(now roce.Time, h *host, p *path.Path) {
	e := t.view.Entry(p.Key().Index)
	if e == nil || !e.SameSockets(p.Local()) {
		t.removePath(now, h, p, errUnderlayGone)
		return
	}
	if e != p.Local() {
		p.SetLocal(e)
		t.hosts.markChanged(h)
	}
	switch {
	case !t.view.Carries(p.Key()):
		t.removePath(now, h, p, errNotAllowed)
	case t.view.Listed(p.Key().Remote) && p.State() == path.Down && !permanent(t.view, p):
		t.removePath(now, h, p, errSilent) // a better local address takes over
	}
}

func (t *Table) removePath(now roce.Time, h *host, p *path.Path, cause error) {
	h.dialer.forget(now, p, cause)
	t.drainEngine(now) // the connections close while the path is still known
	h.out.emit(p, Event{Kind: PathChanged, Detail: "removed", Cause: cause})
	t.hosts.removePath(h, p)
}

// SetOffer changes the traffic class and the window that later connections are offered.
func (t *Table) SetOffer(class roce.TrafficClass, window int) {
	t.config.Class = class
	t.config.Window = window
	t.engine.Reconfigure(t.config.ReceiveMTU, class, window)
}

// SetInterface applies a change in the interface's state or MTU. It closes every
// connection, since each has agreed on the old MTU.
func (t *Table) SetInterface(now roce.Time, up bool, mtu int) {
	t.up = up
	t.config.ReceiveMTU = mtu + frame.HeaderLen
	t.engine.Reconfigure(t.config.ReceiveMTU, t.config.Class, t.config.Window)
	cause := errInterfaceMTU
	if !up {
		cause = errInterfaceDown
	}
	for _, h := range t.hosts.list {
		for _, p := range h.paths.all {
			h.dialer.reconnect(now, p, cause)
			t.hosts.markChanged(h)
		}
	}
	t.flush(now)
}

// Shutdown disconnects every host, and accepts no more connections.
func (t *Table) Shutdown(now roce.Time) {
	t.engine.Shutdown(now)
	t.flush(now)
}

// Quiet reports whether every DREQ of a Shutdown has been answered or given up.
func (t *Table) Quiet() bool { return t.engine.Idle() }

// Advance runs some of the timers that are due. Those of hosts and paths run
// only while the link is running.
func (t *Table) Advance(now roce.Time, running bool) {
	t.engine.Advance(now)
	if running {
		t.advanceHosts(now)
	}
	t.flush(now)
}

func (t *Table) advanceHosts(now roce.Time) {
	for range maxHostsPerAdvance {
		h, ok := t.timers.Due(now)
		if !ok {
			return
		}
		t.hosts.markChanged(h)
		h.advance(now, t.view)
		for _, p := range slices.Clone(h.paths.all) {
			if t.hosts.expired(now, t.view, p) {
				t.removePath(now, h, p, errSilent)
			}
		}
	}
}

// Deadline returns when Advance is next due.
func (t *Table) Deadline(running bool) roce.Time {
	if running {
		return min(t.engine.Deadline(), t.timers.Deadline())
	}
	return t.engine.Deadline()
}

// NextEvent returns the oldest event that has not been returned yet.
func (t *Table) NextEvent() (Event, bool) { return t.out.events.Pop() }

// flush ends every operation on the table. Paths, hosts and the engine each cause
// events for the others, so it repeats until none has any left.
func (t *Table) flush(now roce.Time) {
	t.now = now
	for {
		t.drainEngine(now)
		h, ok := t.hosts.changed.Pop()
		if !ok {
			return
		}
		h.handlePathEvents(now, t.view)
		t.drainEngine(now)
		h.queued = false
		t.hosts.recount(h)
		h.publish(now, !t.config.Datagram)
		t.timers.Set(&h.timer, h.deadline())
		if len(h.paths.all) == 0 {
			t.hosts.removeHost(h)
		} else if slices.ContainsFunc(h.paths.all, (*path.Path).HasEvent) {
			t.hosts.markChanged(h)
		}
	}
}

// drainEngine hands the CM engine's events to their hosts, and queues its messages.
func (t *Table) drainEngine(now roce.Time) {
	for e, ok := t.engine.NextEvent(); ok; e, ok = t.engine.NextEvent() {
		h, p := t.hosts.edit(e.Peer)
		if h != nil {
			t.handleEngineEvent(now, h, p, &e)
		}
	}
	for key, mad, ok := t.engine.NextMAD(); ok; key, mad, ok = t.engine.NextMAD() {
		if to, routable := t.madTarget(key); routable {
			t.out.events.Push(Event{Kind: SendMAD, Key: key, To: to, MAD: mad})
		}
	}
}

// madTarget returns where a CM message goes, or false if its local address has gone.
func (t *Table) madTarget(key roce.GIDPair) (forward.Target, bool) {
	if h := t.hosts.byKey[key]; h != nil {
		return targetAt(h.paths.find(key), gid.Control, roce.QP1), true
	}
	// The path has been removed, but its DREQs are still being repeated.
	local := t.view.Entry(key.Index)
	if local == nil || local.GID() != key.Local {
		return forward.Target{}, false
	}
	return forward.Target{Header: local.Header(gid.Silent, 0, key.Remote), QPN: roce.QP1}, true
}

func (t *Table) handleEngineEvent(now roce.Time, h *host, p *path.Path, e *cm.Event) {
	qpn := e.Conn.LocalQPN
	switch e.Kind {
	case cm.Opened:
		t.conns[qpn] = newConn(now, p, &e.Conn)
		h.connOpened(p, t.conns[qpn])
	case cm.Established:
		h.connEstablished(now, p, t.conns[qpn])
	case cm.Closed:
		h.connClosed(now, p, t.conns[qpn], e.Err)
		delete(t.conns, qpn)
	case cm.Failed:
		h.failedOn(now, t.view, p)
		h.out.emit(p, Event{Kind: ConnectFailed, Cause: e.Err})
	case cm.Refused:
		h.dialer.rejected(now, t.view, p, e.Err)
	case cm.Resolve:
		if len(h.identity.recentIPs) > 0 {
			h.out.emit(p, Event{Kind: BroadcastRequest, IP: h.identity.recentIPs[0]})
		}
	}
}
