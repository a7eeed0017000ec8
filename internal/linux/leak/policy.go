package leak

import (
	"net/netip"

	"go4.org/netipx"

	"ipoibd/internal/linux/fib"
)

// A Policy says what to protect for one interface.
type Policy struct {
	// Subnets are the prefixes of the interface's addresses, and those of the hosts
	// file. No host on the underlay may use an address in them.
	Subnets []netip.Prefix
	// Routes are the configured routes. An address in one is protected unless the
	// kernel has a better route to it by another device.
	Routes   []fib.Static
	Underlay Underlay
}

// Underlay describes the network that carries the interface. A protected prefix
// may contain all of it.
type Underlay struct {
	Devices []string
	Local   []netip.Addr   // this host's addresses
	Peers   []netip.Prefix // the listed peers, and the further sources that are allowed
	Port    uint16
}

// linkScoped lists the unspecified, link-local, multicast and broadcast addresses. A default
// route contains them, but the underlay needs them too, so the firewall does not filter them.
var linkScoped = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/32"),
	netip.MustParsePrefix("224.0.0.0/3"), // multicast and broadcast
	netip.MustParsePrefix("::/128"),
	netip.MustParsePrefix("fe80::/10"),
	netip.MustParsePrefix("ff00::/8"),
}

// A protectedPrefix is a prefix, and the peers inside it that are exempt.
type protectedPrefix struct {
	netip.Prefix
	peers []netip.Prefix
}

// subnets returns the prefixes of Subnets. They exempt no peer,
// because a peer's name may well resolve to its overlay address.
func (p *Policy) subnets() []protectedPrefix {
	var prefixes []protectedPrefix
	for _, subnet := range p.Subnets {
		prefixes = append(prefixes, protectedPrefix{Prefix: subnet.Masked()})
	}
	return prefixes
}

// routes returns the prefixes of the configured routes. An allowed range that is as
// wide as a prefix is not exempt from it, because nothing would be left to protect.
func (p *Policy) routes() []protectedPrefix {
	var prefixes []protectedPrefix
	for _, route := range p.Routes {
		prefix := protectedPrefix{Prefix: route.To}
		for _, peer := range p.Underlay.Peers {
			if prefix.Contains(peer.Addr()) && (peer.IsSingleIP() || peer.Bits() > prefix.Bits()) {
				prefix.peers = append(prefix.peers, peer)
			}
		}
		prefixes = append(prefixes, prefix)
	}
	return prefixes
}

// filteredRanges returns the addresses of the prefixes that the firewall must
// check, which are all but those of the underlay.
func (p *Policy) filteredRanges(prefixes []protectedPrefix) ([]netipx.IPRange, error) {
	var all netipx.IPSetBuilder
	for _, prefix := range prefixes {
		var one netipx.IPSetBuilder
		one.AddPrefix(prefix.Prefix)
		for _, peer := range prefix.peers {
			one.RemovePrefix(peer)
		}
		set, err := one.IPSet()
		if err != nil {
			return nil, err
		}
		all.AddSet(set)
	}
	for _, address := range p.Underlay.Local {
		all.Remove(address)
	}
	for _, prefix := range linkScoped {
		all.RemovePrefix(prefix)
	}
	set, err := all.IPSet()
	if err != nil {
		return nil, err
	}
	return set.Ranges(), nil
}
