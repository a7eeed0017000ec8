package hostnet

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/netwatch"
)

// Toward returns the address from which the kernel would now reach peer if the
// tunnels did not exist. It reports false if there is no such route.
func (s *Snapshot) Toward(peer netip.Addr) (Address, bool) {
	route, ok := lookUp(peer, s.devices[peer.Zone()])
	if ok && slices.Contains(s.tunnels, route.LinkIndex) {
		device := s.bypass(peer)
		if device == 0 {
			return Address{}, false
		}
		route, ok = lookUp(peer, device)
	}
	if !ok {
		return Address{}, false
	}
	source := toAddr(route.Src)
	// The kernel settles for a link-local source while a global one is tentative.
	if source.Is6() && source.IsLinkLocalUnicast() && !peer.IsLinkLocalUnicast() {
		return Address{}, false
	}
	found, ok := s.Find(source)
	for _, a := range s.addresses {
		if a.IfIndex == route.LinkIndex && !a.transient &&
			(a.IP() == source || found.transient && a.Prefix.Contains(source)) {
			return a, true
		}
	}
	return found, ok
}

// lookUp asks the kernel for its route to peer, by the given device unless that is zero.
func lookUp(peer netip.Addr, device int) (netlink.Route, bool) {
	routes, err := netlink.RouteGetWithOptions(peer.Unmap().AsSlice(), &netlink.RouteGetOptions{OifIndex: device})
	if err != nil || len(routes) == 0 {
		return netlink.Route{}, false
	}
	return routes[0], true
}

// bypass returns the device of the main table's best route to peer that is not
// through a tunnel, or zero.
func (s *Snapshot) bypass(peer netip.Addr) (device int) {
	family := netlink.FAMILY_V6
	if peer.Is4() {
		family = netlink.FAMILY_V4
	}
	routes, _ := netwatch.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, family) })
	bestBits, bestMetric := -1, 0
	for _, r := range routes {
		if r.Type != unix.RTN_UNICAST || r.Dst == nil || !toPrefix(r.Dst).Contains(peer) {
			continue
		}
		index := r.LinkIndex
		for _, hop := range r.MultiPath {
			if !slices.Contains(s.tunnels, hop.LinkIndex) {
				index = hop.LinkIndex
				break
			}
		}
		bits := toPrefix(r.Dst).Bits()
		if index != 0 && !slices.Contains(s.tunnels, index) && (bits > bestBits || bits == bestBits && r.Priority < bestMetric) {
			device, bestBits, bestMetric = index, bits, r.Priority
		}
	}
	return device
}
