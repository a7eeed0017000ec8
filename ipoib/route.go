package ipoib

import (
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"
)

// routeTable mirrors the routes that leave by the interface, because a TUN
// hands over a packet without its next hop.
type routeTable struct {
	gateways   *bart.Table[netip.Addr] // nil while every route is direct
	broadcasts []netip.Addr
}

var limitedBroadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

func (t *routeTable) set(state Interface) {
	*t = routeTable{broadcasts: []netip.Addr{limitedBroadcast}}
	table, indirect := new(bart.Table[netip.Addr]), false
	for _, p := range state.Addresses {
		table.Insert(p.Masked(), netip.Addr{})
		if p.Addr().Is4() && p.Bits() < 31 {
			b := p.Addr().As4()
			for bit := p.Bits(); bit < 32; bit++ {
				b[bit/8] |= 0x80 >> (bit % 8)
			}
			t.broadcasts = append(t.broadcasts, netip.AddrFrom4(b))
		}
	}
	for _, r := range state.Routes {
		table.Insert(r.Prefix.Masked(), r.Gateway)
		indirect = indirect || r.Gateway.IsValid()
	}
	if indirect {
		t.gateways = table
	}
}

// nextHop returns the neighbour that takes packets for dst, or false if they are for all.
func (t *routeTable) nextHop(dst netip.Addr) (hop netip.Addr, unicast bool) {
	if dst.IsMulticast() || slices.Contains(t.broadcasts, dst) {
		return hop, false
	}
	if t.gateways != nil {
		if gateway, _ := t.gateways.Lookup(dst); gateway.IsValid() {
			return gateway, true
		}
	}
	return dst, true
}
