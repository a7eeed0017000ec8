package hostnet

import (
	"net/netip"
	"slices"

	"ipoibd/roce"
)

// maxRouteLookups bounds the peers tried in search of one that has a route.
const maxRouteLookups = 8

// Bind names one address, or all those of a device. Exactly one field is set.
type Bind struct {
	Addr   netip.Addr
	Device string
}

// Needs are what an interface asks of its underlay.
type Needs struct {
	Interface string
	Bind      []Bind // if empty, the routes to the peers decide
	Peers     []netip.Addr
	Group     netip.Addr // if one is configured
}

// A Choice is the underlay of one interface.
type Choice struct {
	Addresses []Address // to use now, in order of preference
	Problems  []Problem
}

// Choose returns the underlay that meets an interface's needs.
func (s *Snapshot) Choose(n Needs) (c Choice) {
	complain := func(p Problem) {
		p.Interface = n.Interface
		c.Problems = append(c.Problems, p)
	}
	var found []Address
	for _, b := range n.Bind {
		addresses := s.Bound(b, n.Peers)
		switch {
		case len(addresses) > 0:
			found = append(found, addresses...)
		case b.Addr.IsValid():
			complain(Problem{Kind: NoSuchAddress, Bind: b})
		case s.HasDevice(b.Device):
			complain(Problem{Kind: Unaddressed, Bind: b})
		default:
			complain(Problem{Kind: NoSuchDevice, Bind: b})
		}
	}
	if len(n.Bind) == 0 {
		if found = s.towardPeers(n.Peers); len(found) == 0 {
			complain(Problem{Kind: NoRoute})
		}
	}
	for _, a := range found {
		switch {
		case !a.Up:
			complain(Problem{Kind: Down, Address: a})
		case roce.PathMTUFor(a.MTU) == 0:
			complain(Problem{Kind: SmallMTU, Address: a})
		default:
			c.Addresses = append(c.Addresses, a)
		}
	}
	if len(c.Problems) > 0 {
		return c
	}

	// With addresses of the wrong IP version a link is up, and hears nothing.
	if len(n.Peers) > 0 && !slices.ContainsFunc(n.Peers, c.speaks) {
		complain(Problem{Kind: PeerVersion})
	}
	if n.Group.IsValid() && !c.speaks(n.Group) {
		complain(Problem{Kind: GroupVersion, Group: n.Group})
	}
	return c
}

// speaks reports whether an address in use has the IP version of ip.
func (c Choice) speaks(ip netip.Addr) bool {
	return slices.ContainsFunc(c.Addresses, func(a Address) bool { return a.IP().Is4() == ip.Is4() })
}

// Bound returns the addresses that b stands for, usable or not. Nearly every
// device has a link-local address, which counts only if the device has no other
// or a peer is link-local too.
func (s *Snapshot) Bound(b Bind, peers []netip.Addr) []Address {
	if b.Addr.IsValid() {
		if a, ok := s.Find(b.Addr); ok {
			return []Address{a}
		}
		return nil
	}
	all := s.OnDevice(b.Device)
	wider := slices.DeleteFunc(slices.Clone(all), func(a Address) bool { return a.IP().IsLinkLocalUnicast() || a.IP().IsLoopback() })
	if len(wider) == 0 || slices.ContainsFunc(peers, netip.Addr.IsLinkLocalUnicast) {
		return all
	}
	return wider
}

// towardPeers returns, for each IP version among the peers, the source address
// of the route to the first of them.
func (s *Snapshot) towardPeers(peers []netip.Addr) (found []Address) {
	var own []Address
	var others []netip.Addr
	for _, peer := range peers {
		if a, ok := s.Find(peer); ok {
			own = append(own, a)
		} else {
			others = append(others, peer)
		}
	}
	for _, is4 := range []bool{true, false} {
		source, ok := s.firstRoute(others, is4)
		// A list that serves all hosts names this one, and the others let in only that address.
		listed := slices.IndexFunc(own, func(a Address) bool {
			return a.IP().Is4() == is4 && (!ok || a.Routed || a.IfIndex == source.IfIndex)
		})
		switch {
		case listed >= 0 && !slices.Contains(own, source):
			found = append(found, own[listed])
		case ok:
			found = append(found, source)
		}
	}
	return found
}

func (s *Snapshot) firstRoute(peers []netip.Addr, is4 bool) (Address, bool) {
	lookups := 0
	for _, peer := range peers {
		if peer.Is4() != is4 || lookups == maxRouteLookups {
			continue
		}
		lookups++
		if source, ok := s.Toward(peer); ok {
			return source, true
		}
	}
	return Address{}, false
}

// SpeaksIPv4 reports whether an interface with these binds could reach any of
// the peers over IPv4.
func (s *Snapshot) SpeaksIPv4(binds []Bind, peers []netip.Addr) bool {
	if len(binds) == 0 {
		_, ok := s.firstRoute(peers, true)
		return ok
	}
	is4 := func(a Address) bool { return a.IP().Is4() }
	return slices.ContainsFunc(binds, func(b Bind) bool {
		return b.Addr.Is4() || slices.ContainsFunc(s.OnDevice(b.Device), is4)
	})
}

// Source returns the one address from which to speak to a single peer. Of the
// bound addresses it prefers the kernel's choice, then one in the peer's subnet,
// then any of its IP version.
func (s *Snapshot) Source(binds []Bind, peer netip.Addr) (Address, bool) {
	routed, reachable := s.Toward(peer)
	if len(binds) == 0 {
		return routed, reachable
	}
	var bound []Address
	for _, b := range binds {
		if a, ok := s.Find(b.Addr); ok {
			bound = append(bound, a)
		}
		bound = append(bound, s.OnDevice(b.Device)...)
	}
	for _, fits := range []func(Address) bool{
		func(a Address) bool { return reachable && a.IP() == routed.IP() },
		func(a Address) bool { return a.Prefix.Contains(peer.WithZone("")) },
		func(a Address) bool { return a.IP().Is4() == peer.Is4() },
	} {
		if i := slices.IndexFunc(bound, fits); i >= 0 {
			return bound[i], true
		}
	}
	return Address{}, false
}
