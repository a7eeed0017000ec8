package ipoib

import (
	"net/netip"
	"time"

	"golang.org/x/time/rate"

	"ipoibd/cm"
	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// link is one IPoIB interface.
type link struct {
	device *Device
	index  int
	config LinkConfig
	ud     roce.UD
	qp1    roce.UD // this partition's view of QP1
	cm     *cm.Engine

	up        bool
	mtu       int
	gids      []*GIDEntry // by preference
	linkLocal netip.Prefix
	addresses addressTable
	routes    routeTable
	neighbors neighborTable

	listed   map[roce.GID]bool
	peers    map[cm.Peer]*peer
	peerList []*peer // the same, in a repeatable order
	audience audience
	hello    repeater

	heldBytes int
	icmpLimit *rate.Limiter
	fragment  []byte // room to build one
	due       roce.Time
}

func newLink(d *Device, index int, config LinkConfig) *link {
	l := &link{
		device:    d,
		index:     index,
		ud:        roce.UD{QPN: config.UDQPN(), PKey: config.PKey, QKey: config.QKey},
		qp1:       roce.UD{QPN: roce.QP1, PKey: config.PKey, QKey: roce.QP1QKey},
		mtu:       MaxMTU,
		peers:     make(map[cm.Peer]*peer),
		icmpLimit: rate.NewLimiter(icmpRate, icmpBurst),
		due:       roce.Never,
	}
	l.neighbors.byIP = make(map[netip.Addr]*neighbor)
	l.cm = cm.New(cm.Config{
		QPN: l.ud.QPN, PKey: config.PKey, ReceiveMTU: l.receiveMTU(), Lanes: d.config.Connections,
		Datagram: config.Datagram, Class: d.class(), QPNPrefix: uint8(index + 1),
		Instance: d.instance, Window: d.config.Window, Seed: d.random.Uint64(),
	})
	l.configure(0, config)
	return l
}

func (l *link) configure(now roce.Time, config LinkConfig) {
	d := l.device
	l.config, l.listed = config, make(map[roce.GID]bool, len(config.Peers))
	for _, a := range config.Peers {
		l.listed[roce.GIDOf(a)] = true
	}
	l.cm.Reconfigure(l.receiveMTU(), d.class(), d.config.Window)
	l.reviewPeers(now)
	data, cnp := d.connClasses()
	for _, p := range l.peerList {
		for _, c := range p.conns {
			c.qp.Tune(data, cnp, d.config.MaxRate, d.config.DCQCN)
			c.worker.schedule(c)
		}
	}
}

// SetInterface tells a link the state of its kernel interface.
func (d *Device) SetInterface(now roce.Time, link int, state Interface) {
	l := d.links[link]
	l.routes.set(state)
	l.setAddresses(now, state.Addresses)
	if mtu := min(max(state.MTU, minMTU), MaxMTU); mtu != l.mtu || state.Up != l.up {
		l.mtu, l.up = mtu, state.Up
		l.cm.Reconfigure(l.receiveMTU(), d.class(), d.config.Window)
		cause := errInterfaceMTU
		if !l.up {
			cause = errInterfaceDown
			l.dropHeld()
		}
		for _, p := range l.peerList {
			p.reconnect(now, cause)
		}
		l.introduce(now)
	}
	d.Control(now)
}

func (l *link) receiveMTU() int { return l.mtu + frame.HeaderLen }

// running reports whether the link carries traffic.
func (l *link) running() bool { return l.up && len(l.gids) > 0 && !l.device.stopping }

// addr returns the link-layer address on one GID.
func (l *link) addr(g roce.GID) frame.LinkAddr {
	return frame.LinkAddr{RC: !l.config.Datagram, QPN: l.ud.QPN, GID: g}
}

// introduce makes the host and its addresses known to the others.
func (l *link) introduce(now roce.Time) {
	l.hello.start(now)
	for _, a := range l.addresses.list {
		a.announce.start(now)
	}
	l.wake(now)
}

// wake makes sure that the link's timers run at t. They share this one
// deadline, and each sets it again when it is not yet done.
func (l *link) wake(t roce.Time) { l.due = min(l.due, t) }

// wakeAbout rounds t up, so that the slow timers of many peers fire together.
func (l *link) wakeAbout(t roce.Time) {
	const grain = roce.Time(250 * time.Millisecond)
	l.wake((t + grain - 1) / grain * grain)
}

func (l *link) advance(now roce.Time) {
	if now >= l.cm.Deadline() {
		l.cm.Advance(now)
	}
	l.serveCM(now)
	if now < l.due {
		return
	}
	l.due = roce.Never
	if l.running() {
		if l.hello.fire(now, l) {
			l.greetAll()
		}
		l.advanceAddresses(now)
		l.advanceNeighbors(now)
		l.advancePeers(now)
		l.serveCM(now)
	}
}

// repeater times a broadcast that is sent a few times, since nobody acknowledges it.
type repeater struct {
	left int
	next roce.Time
}

const (
	repeats        = 3
	repeatInterval = 600 * time.Millisecond
)

func (r *repeater) start(now roce.Time) { *r = repeater{left: repeats, next: now} }

// fire reports whether to send now.
func (r *repeater) fire(now roce.Time, l *link) bool {
	due := r.left > 0 && now >= r.next
	if due {
		r.left, r.next = r.left-1, now.Add(repeatInterval)
	}
	if r.left > 0 {
		l.wake(r.next)
	}
	return due
}
