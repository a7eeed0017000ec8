package neigh

import (
	"iter"
	"net/netip"
	"slices"

	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/frame"
	"ipoibd/roce"
)

// maxTimersPerAdvance bounds one call of Advance, so that the worker that makes
// it soon returns to its packets.
const maxTimersPerAdvance = 256

// Resolver is the address resolution of one link. It is not safe for concurrent use.
type Resolver struct {
	own     ownAddresses
	table   table
	router  bool
	events  eventQueue
	refused uint64
}

// Sender describes the host that a frame came from.
type Sender struct {
	Host HostID
	// Instance is the number from its hello, or 0 if it has sent none.
	Instance uint32
	// Addr is its link address, and Self is this host's on the same path.
	Addr, Self frame.LinkAddr
}

// New returns a resolver with no addresses and no neighbours. The instance is the
// number in this host's hellos. Requests are repeated less often on a slow link.
func New(instance uint32, detector *overload.Detector) *Resolver {
	r := new(Resolver)
	r.own = ownAddresses{events: &r.events, instance: instance}
	r.table = table{events: &r.events, overload: detector, byIP: map[netip.Addr]*entry{}, byHost: map[HostID][]*entry{}}
	return r
}

// SetAddresses gives the addresses that are on the interface, and those that the
// configuration wants there. A new configured address is used only after probes
// have found no other holder. Any other new address is announced at once.
func (r *Resolver) SetAddresses(now roce.Time, assigned, configured []netip.Prefix) {
	r.own.set(now, assigned, configured)
}

// SetRouter says whether advertisements of this host's addresses have the Router flag.
func (r *Resolver) SetRouter(router bool) { r.router = router }

// SetLinkLocal gives the derived link-local address. It is the source of IPv6 requests while
// the interface has no IPv6 address.
func (r *Resolver) SetLinkLocal(ip netip.Addr) { r.own.linkLocal = ip }

// SetBroadcastCopies says how many packets one broadcast request takes.
func (r *Resolver) SetBroadcastCopies(copies int) { r.table.broadcastCopies = copies }

// Reannounce is for a link that has new peers or new underlay addresses. It
// announces the addresses that are held, and starts the probes for the others again.
func (r *Resolver) Reannounce(now roce.Time) {
	for _, a := range r.own.list {
		a.startAnnouncing(now)
		if a.state == tentative {
			a.startProbing(now)
		}
		r.own.applyListed(a)
		r.own.schedule(a)
	}
}

// ExtendProbing is for a peer that has only now become reachable, and so may have
// missed the probes that are under way.
func (r *Resolver) ExtendProbing(now roce.Time) {
	for _, a := range r.own.list {
		a.extendProbing(now, maxProbeExtension)
	}
}

// Resolve says that there is traffic for ip. An answer from before staleBefore
// has to be confirmed.
func (r *Resolver) Resolve(now roce.Time, ip netip.Addr, staleBefore roce.Time) {
	if e := r.table.byIP[ip]; e != nil {
		e.listed = false
	}
	r.table.resolve(now, ip, staleBefore)
}

// Reassign gives one host's addresses to another, when the two prove to be the
// same. If to is zero, the addresses are forgotten.
func (r *Resolver) Reassign(from, to HostID) { r.table.reassign(from, to) }

// Advance runs some of the timers that are due.
func (r *Resolver) Advance(now roce.Time) {
	for range maxTimersPerAdvance {
		if a, ok := r.own.timers.Due(now); ok {
			r.own.expire(now, a)
			continue
		}
		e, ok := r.table.timers.Due(now)
		if !ok {
			return
		}
		r.table.expire(now, e)
	}
}

// Deadline returns when Advance is next due.
func (r *Resolver) Deadline() roce.Time {
	return min(r.own.timers.Deadline(), r.table.timers.Deadline())
}

// NextEvent returns the oldest event that has not been returned yet.
func (r *Resolver) NextEvent() (Event, bool) { return r.events.Pop() }

// Refused returns how many frames were dropped because the table was full.
func (r *Resolver) Refused() uint64 { return r.refused }

// Owns reports whether ip is on the interface, and the link answers for it.
func (r *Resolver) Owns(ip netip.Addr) bool { return r.own.usable(ip) }

// Pending reports whether ip is a configured address that is not in use yet.
func (r *Resolver) Pending(ip netip.Addr) bool { return r.own.byIP[ip] != nil && !r.own.usable(ip) }

// Addresses returns the addresses on the interface. The caller must not change them.
func (r *Resolver) Addresses() []netip.Prefix { return r.own.prefixes }

// Probing reports whether there is a configured address for which it is not yet
// known whether another host holds it.
func (r *Resolver) Probing() bool {
	return slices.ContainsFunc(r.own.list, func(a *ownAddress) bool { return a.state == tentative && a.claimant == 0 })
}

// Conflict is an address of this host that another host claims.
type Conflict struct {
	IP       netip.Addr
	Claimant frame.LinkAddr
	// Blocked says that this host leaves the address to the claimant. Otherwise both use it.
	Blocked bool
}

// Conflicts returns the present conflicts.
func (r *Resolver) Conflicts() []Conflict {
	var conflicts []Conflict
	for _, a := range r.own.list {
		if a.claimant != 0 {
			conflicts = append(conflicts, Conflict{IP: a.ip, Claimant: a.claimantAddr, Blocked: a.state != held})
		}
	}
	return conflicts
}

// Neighbors yields the addresses that there has been traffic for, in no order.
// The host is zero while the address is being resolved.
func (r *Resolver) Neighbors() iter.Seq2[netip.Addr, HostID] {
	return func(yield func(netip.Addr, HostID) bool) {
		for ip, e := range r.table.byIP {
			if e.state == overheard {
				continue
			}
			host := e.host
			if e.state == resolving {
				host = 0
			}
			if !yield(ip, host) {
				return
			}
		}
	}
}
