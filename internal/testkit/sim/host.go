package sim

import (
	"fmt"
	"net/netip"

	"ipoibd/internal/wire/offload"
	"ipoibd/roce"
)

// kind is the software that a host runs.
type kind string

const (
	ipoibd  kind = "ipoibd"
	plain   kind = "plain"   // RFC 4755 and nothing more
	linux   kind = "linux"   // as Linux's driver behaves
	refuser kind = "refuser" // offers connected mode, but rejects every REQ
)

const qkey roce.QKey = 0xb1b

// settings are a host's configuration. A restart may change them.
type settings struct {
	kind           kind
	qpn            roce.QPN
	mtu, linkMTU   int
	slots, workers int
	window         int
	datagram       bool
	routesPerFlow  bool // as with multipath routes, or rules that match ports
	// detectsConflicts makes an ipoibd start as the real daemon does. It probes for its
	// address before it uses it, and then adds an IPv6 link-local address.
	detectsConflicts bool
	encryption       encryption
	keyFile          int // its index in cryptoState.keyFiles
	identity
	// Broadcasts go to group if it is set, and otherwise to each of peers.
	group netip.Addr
	peers []netip.Addr
	// limits, if set, makes an ipoibd run on a [machine] with limited resources.
	limits *limits
}

// stack is a host's software, from one start to the following stop.
type stack interface {
	receive(*roce.Train)
	// write takes an IP packet from the kernel, with the offload work that is left on it.
	write(flow int, packet []byte, work offload.Work)
	// turn does all the work that is due, and returns the time of the next turn.
	turn() roce.Time
	// connections returns this host's ends of its connections to a peer.
	connections(peer *host) []connEnd
	// shutDown begins an orderly stop, and crash is an abrupt one.
	shutDown()
	crash()
}

// connEnd is one end of a connection.
type connEnd struct {
	slot          int
	local, remote roce.QPN
	mtu           int
	pathMTU       roce.PathMTU
	established   bool
}

// mirrors reports whether e and o are the two ends of one established connection.
func (e connEnd) mirrors(o connEnd) bool {
	return e.slot == o.slot && e.local == o.remote && e.remote == o.local && e.pathMTU == o.pathMTU && e.established && o.established
}

// host is a machine on the fabric. It outlives the stacks that run on it.
type host struct {
	settings
	sim               *sim
	number            int
	underlay, overlay netip.Addr
	gid               roce.GID

	stack    stack    // nil while the host is off
	machine  *machine // nil if the host has no limits
	stopping bool
	nextTurn roce.Time
	turns    int // how often it has woken up
	// routeVersion changes when the kernel announces a change of its routes.
	routeVersion uint64
}

func underlayOf(number int, ipv6 bool) netip.Addr {
	if ipv6 {
		return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 14: byte(number >> 8), 15: byte(number)})
	}
	return netip.AddrFrom4([4]byte{192, 0, 2, byte(number)})
}

// addHost adds a host that is still off. Overlay addresses come from the range
// for benchmarks, because the ranges for documentation are too small for 1000 hosts.
func (s *sim) addHost(ipv6 bool, config settings) *host {
	n := len(s.hosts) + 1
	h := &host{
		settings: config, sim: s, number: n, nextTurn: roce.Never,
		underlay: underlayOf(n, ipv6), overlay: netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}),
	}
	h.gid = roce.GIDOf(h.underlay)
	s.hosts = append(s.hosts, h)
	s.fabric.byGID[h.gid] = h
	return h
}

func (h *host) String() string { return fmt.Sprintf("%s%d", h.kind, h.number) }

// connects reports whether h takes part in connections.
func (h *host) connects() bool { return h.kind != refuser && !h.datagram }

func (h *host) start() {
	h.sim.logf("%v starts: QPN %d, MTU %d on %d, %d slots, %d workers, datagram mode %v", h, h.qpn, h.mtu, h.linkMTU, h.slots, h.workers, h.datagram)
	h.stopping = false
	switch {
	case h.kind != ipoibd:
		h.stack = newForeign(h)
	case h.limits == nil:
		h.stack = newDaemon(h)
	default:
		h.machine = newMachine(newDaemon(h))
		h.stack = h.machine
	}
	h.wake(h.sim.now)
}

func (h *host) shutDown() {
	h.sim.logf("%v shuts down", h)
	h.stopping = true
	h.stack.shutDown()
	h.wake(h.sim.now)
}

func (h *host) powerOff() {
	h.sim.logf("%v is off", h)
	h.stack.crash()
	h.stack = nil
}

// wake schedules a turn at the given time, unless an earlier one is scheduled.
func (h *host) wake(at roce.Time) {
	s := h.sim
	at = max(at, s.now)
	if at >= h.nextTurn {
		return
	}
	h.nextTurn = at
	s.after(at.Sub(s.now), func() {
		if h.nextTurn != at { // An earlier turn has replaced this one.
			return
		}
		h.nextTurn = roce.Never
		if h.stack != nil {
			h.turns++
			h.wake(h.stack.turn())
		}
	})
}

// flush puts the shared batch on the wire.
func (h *host) flush() {
	for _, t := range h.sim.batch.Trains() {
		if h.machine != nil {
			h.machine.send(t)
		} else {
			h.sim.fabric.send(h, t)
		}
	}
	h.sim.batch.Reset()
}
