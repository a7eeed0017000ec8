package ipoib

import (
	"net/netip"
	"slices"

	"ipoibd/cm"
	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/frame"
	"ipoibd/ipoib/internal/drop"
	"ipoibd/ipoib/internal/forward"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/host"
	"ipoibd/ipoib/internal/membership"
	"ipoibd/ipoib/internal/neigh"
	"ipoibd/roce"
)

// link is the control plane of one IPoIB interface. It joins the host table and the
// neighbour resolver to the workers. This file applies the configuration and runs the
// timers, receive.go handles the workers' events, and dispatch.go acts on the results.
type link struct {
	index   int
	device  Config
	config  LinkConfig
	members membership.Table

	hosts     *host.Table
	neighbors *neigh.Resolver
	overload  *overload.Detector // shared by hosts and neighbors
	sender    controlSender
	plane     *forward.Plane
	events    reporter

	up, stopping bool
	mtu          int
	gids         []*gid.Entry
	view         *gid.View
	broadcasts   *forward.BroadcastAddrs
	linkLocal    netip.Addr
	consult      func(NeighborQuery) // see [Interface]

	burst          sessionBurst
	nextRecipients roce.Time // when the broadcast recipients may next be rebuilt
	drops          drop.Counts
	refusals       drop.Refusals
}

func newLink(device Config, index int, instance uint32, seed uint64, plane *forward.Plane, events *eventQueue) *link {
	c := device.Links[index]
	detector := new(overload.Detector)
	l := &link{
		index:      index,
		neighbors:  neigh.New(instance, detector),
		overload:   detector,
		plane:      plane,
		events:     reporter{queue: events, link: c.Name},
		mtu:        MaxMTU,
		broadcasts: forward.NewBroadcastAddrs(nil),
	}
	l.hosts = host.NewTable(cm.Config{
		Overload:   detector,
		QPN:        c.UDQPN(),
		PKey:       c.PKey,
		ReceiveMTU: l.mtu + frame.HeaderLen,
		Slots:      device.Connections,
		Workers:    device.Workers,
		Datagram:   c.Datagram,
		QPNPrefix:  uint8(index + 1),
		Instance:   instance,
		Seed:       seed,
		Features:   cm.FeatureInterleave | cm.FeatureOffload | cm.FeatureUnordered | cm.FeatureCredits,
	})
	l.sender = controlSender{
		link:          index,
		plane:         plane,
		hosts:         l.hosts,
		neighbors:     l.neighbors,
		ud:            roce.UD{QPN: c.UDQPN(), PKey: c.PKey, QKey: c.QKey},
		connectedMode: !c.Datagram,
		instance:      instance,
		mtu:           l.mtu,
	}
	l.configure(0, device, nil)
	return l
}

// running reports whether the link carries traffic.
func (l *link) running() bool { return l.up && len(l.gids) > 0 && !l.stopping }

func (l *link) configure(now roce.Time, device Config, all map[roce.GIDIndex]*gid.Entry) {
	l.device = device
	l.config = device.Links[l.index]
	l.members = l.config.memberTable()
	l.events.tracing = device.Trace
	l.hosts.SetOffer(roce.ClassOf(device.DSCP), device.Window)
	l.events.formerMembers = l.events.members
	l.events.members = l.members
	l.setGIDs(now, all, l.gids)
	l.events.formerMembers = membership.Table{}
}

// setGIDs gives the link the device's whole GID table, and the entries that it uses.
func (l *link) setGIDs(now roce.Time, all map[roce.GIDIndex]*gid.Entry, own []*gid.Entry) {
	changed := !slices.Equal(own, l.gids)
	l.gids = own
	l.view = gid.NewView(all, own, l.config.rules(l.members, l.sender.sessions != nil))
	l.sender.view = l.view
	l.updateLinkLocal()
	l.updateWorkers()
	newPeers := l.hosts.SetView(now, l.view)
	if newPeers || changed {
		l.announce(now)
	}
	l.nextRecipients = 0 // a peer that is no longer allowed must get no more broadcasts
	l.dispatch(now)      // the neighbours of merged hosts must move before they are checked
	l.updateNeighbors()
	l.advance(now)
}

func (l *link) setInterface(now roce.Time, state *Interface) {
	l.broadcasts = forward.NewBroadcastAddrs(state.Addresses)
	l.neighbors.SetAddresses(now, state.Addresses, state.Configured)
	l.neighbors.SetRouter(state.Router)
	l.consult = state.Consult

	mtu := min(max(state.MTU, minMTU), MaxMTU)
	changed := mtu != l.mtu || state.Up != l.up
	l.up = state.Up
	l.mtu = mtu
	l.sender.mtu = mtu
	l.updateWorkers()
	if changed {
		l.hosts.SetInterface(now, l.up, mtu)
		l.announce(now)
	}
	l.advance(now)
}

func (l *link) shutdown(now roce.Time) {
	l.stopping = true
	l.updateWorkers()
	l.hosts.Shutdown(now)
	l.dispatch(now)
}

func (l *link) updateWorkers() {
	class := roce.ClassOf(l.device.DSCP)
	l.plane.SetSettings(l.index, &forward.Settings{
		Running:    l.running(),
		UD:         l.sender.ud,
		View:       l.view,
		Broadcasts: l.broadcasts,
		// Only a connection can react to congestion, so datagrams are not ECN-capable.
		Class:     class,
		ConnClass: class | roce.ECT0,
		CNPClass:  roce.ClassOf(l.device.CNPDSCP) | roce.ECT0,
		MaxRate:   l.device.MaxRate,
		DCQCN:     l.device.DCQCN,
	})
}

// announce makes this host and its addresses known to the others.
func (l *link) announce(now roce.Time) {
	l.sender.startHellos(now)
	l.neighbors.Reannounce(now)
}

// sessionOpened is called when an encrypted session opens with a peer that had none.
func (l *link) sessionOpened(now roce.Time, from *gid.Entry, to forward.Target) {
	l.burst.add(now)
	l.neighbors.ExtendProbing(now)
	if l.running() {
		// Everything that was sent to the peer before now may have been dropped.
		l.sender.send(to, l.sender.hello(from))
	}
}

// advance runs the timers that are due.
func (l *link) advance(now roce.Time) {
	l.hosts.Advance(now, l.running())
	l.dispatch(now)
	if l.running() {
		l.sender.advance(now)
		l.neighbors.Advance(now)
		l.dispatch(now)
	}
}

func (l *link) deadline() roce.Time {
	next := l.hosts.Deadline(l.running())
	if l.hosts.RecipientsStale() {
		next = min(next, l.nextRecipients)
	}
	if l.running() {
		next = min(next, l.sender.deadline(), l.neighbors.Deadline())
	}
	return next
}
