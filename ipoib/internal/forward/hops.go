package forward

import (
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"
)

// Hops has an interface's broadcast addresses, and the fixed routes of a link that
// has no router to ask. It never changes once workers have it.
type Hops struct {
	table      bart.Table[netip.Addr]
	indirect   bool // some route has a gateway
	broadcasts []netip.Addr
}

// NewHops returns the routes that an interface's addresses imply.
func NewHops(addresses []netip.Prefix) *Hops {
	h := &Hops{broadcasts: []netip.Addr{netip.AddrFrom4([4]byte{255, 255, 255, 255})}}
	for _, p := range addresses {
		h.Add(p, netip.Addr{})
		if p.Addr().Is4() && p.Bits() < 31 {
			b := p.Addr().As4()
			for bit := p.Bits(); bit < 32; bit++ {
				b[bit/8] |= 0x80 >> (bit % 8)
			}
			h.broadcasts = append(h.broadcasts, netip.AddrFrom4(b))
		}
	}
	return h
}

// Add adds a route. It is direct if the gateway is the zero Addr.
func (h *Hops) Add(to netip.Prefix, gateway netip.Addr) {
	h.table.Insert(to.Masked(), gateway)
	h.indirect = h.indirect || gateway.IsValid()
}

// next returns the neighbour that takes packets for dst, or false if they are for all.
func (h *Hops) next(dst netip.Addr) (hop netip.Addr, unicast bool) {
	if dst.IsMulticast() || slices.Contains(h.broadcasts, dst) {
		return hop, false
	}
	if h.indirect {
		if gateway, _ := h.table.Lookup(dst); gateway.IsValid() {
			return gateway, true
		}
	}
	return dst, true
}
