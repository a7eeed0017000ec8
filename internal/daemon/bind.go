package daemon

import (
	"fmt"
	"net/netip"
	"slices"

	"ipoibd/internal/config"
	"ipoibd/internal/underlay"
	"ipoibd/roce"
)

// maxRouteLookups bounds the peers tried in search of one that has a route.
const maxRouteLookups = 8

// underlayFor returns the addresses that an interface should use now, in order
// of preference, and why it lacks any that it is meant to have.
func underlayFor(host *underlay.Host, settings *config.Interface, peers []netip.Addr) (usable []underlay.Address, missing []error) {
	var found []underlay.Address
	for _, b := range settings.Bind {
		addresses, err := bound(host, b, peers)
		if err != nil {
			missing = append(missing, err)
		}
		found = append(found, addresses...)
	}
	if len(settings.Bind) == 0 {
		if found = towardPeers(host, peers); len(found) == 0 {
			missing = append(missing, fmt.Errorf("%s has no route to a peer; waiting for one, or name the underlay with --bind", settings.Name))
		}
	}
	for _, a := range found {
		switch {
		case !a.Up:
			missing = append(missing, fmt.Errorf("underlay device %s is down; waiting for it", a.Device))
		case roce.PathMTUFor(a.MTU) == 0:
			missing = append(missing, fmt.Errorf("underlay device %s has MTU %d, too small for RoCE; raise it", a.Device, a.MTU))
		default:
			usable = append(usable, a)
		}
	}
	if len(missing) == 0 {
		missing = versionMismatches(settings, peers, usable)
	}
	return usable, missing
}

// versionMismatches reports a group, or a whole list of peers, that no address
// in use has the IP version for. Such a link is up, and hears nothing.
func versionMismatches(settings *config.Interface, peers []netip.Addr, usable []underlay.Address) (errs []error) {
	reachable := func(ip netip.Addr) bool {
		return slices.ContainsFunc(usable, func(a underlay.Address) bool { return a.IP().Is4() == ip.Is4() })
	}
	if len(peers) > 0 && !slices.ContainsFunc(peers, reachable) {
		errs = append(errs, fmt.Errorf("%s has no underlay address of its peers' IP version; waiting for one, or correct --bind", settings.Name))
	}
	if group := settings.Group; group.IsValid() && !reachable(group) {
		errs = append(errs, fmt.Errorf("%s has no underlay address of the IP version of group %s; waiting for one, or correct --group", settings.Name, group))
	}
	return errs
}

func bound(host *underlay.Host, b config.Bind, peers []netip.Addr) ([]underlay.Address, error) {
	if b.Addr.IsValid() {
		if a, ok := host.Find(b.Addr); ok {
			return []underlay.Address{a}, nil
		}
		return nil, fmt.Errorf("no underlay device has the address %s; waiting for it, or correct --bind", b.Addr)
	}
	if !host.HasDevice(b.Device) {
		return nil, fmt.Errorf("there is no underlay device %s; waiting for it, or correct --bind", b.Device)
	}
	all := host.OnDevice(b.Device)
	if len(all) == 0 {
		return nil, fmt.Errorf("underlay device %s has no address; waiting for one", b.Device)
	}
	// Nearly every device has a link-local address. It is used only if nothing else would do.
	wider := slices.DeleteFunc(slices.Clone(all), func(a underlay.Address) bool { return a.IP().IsLinkLocalUnicast() || a.IP().IsLoopback() })
	if len(wider) == 0 || slices.ContainsFunc(peers, netip.Addr.IsLinkLocalUnicast) {
		return all, nil
	}
	return wider, nil
}

// towardPeers returns, for each IP version among the peers, the source address
// of the route to the first of them.
func towardPeers(host *underlay.Host, peers []netip.Addr) (found []underlay.Address) {
	var own []underlay.Address
	var others []netip.Addr
	for _, peer := range peers {
		if a, ok := host.Find(peer); ok {
			own = append(own, a)
		} else {
			others = append(others, peer)
		}
	}
	for _, is4 := range []bool{true, false} {
		source, ok := firstRoute(host, others, is4)
		// A list that serves all hosts names this one, and the others let in only that address.
		listed := slices.IndexFunc(own, func(a underlay.Address) bool {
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

func firstRoute(host *underlay.Host, peers []netip.Addr, is4 bool) (underlay.Address, bool) {
	lookups := 0
	for _, peer := range peers {
		if peer.Is4() != is4 || lookups == maxRouteLookups {
			continue
		}
		lookups++
		if source, ok := host.Toward(peer); ok {
			return source, true
		}
	}
	return underlay.Address{}, false
}

// peersOf returns an interface's peers as addresses. Of a name that has both
// kinds it takes the IPv4 ones, unless only IPv6 could reach them.
func peersOf(host *underlay.Host, settings *config.Interface, known map[string][]netip.Addr) (peers []netip.Addr) {
	seen := make(map[netip.Addr]bool)
	for _, p := range settings.Peers {
		addresses := []netip.Addr{p.Addr}
		if p.Name != "" {
			addresses = known[p.Name]
			if slices.ContainsFunc(addresses, netip.Addr.Is4) && slices.ContainsFunc(addresses, netip.Addr.Is6) {
				use4 := speaksIPv4(host, settings, addresses)
				addresses = slices.DeleteFunc(slices.Clone(addresses), func(a netip.Addr) bool { return a.Is4() != use4 })
			}
		}
		for _, a := range addresses {
			if !seen[a] {
				seen[a] = true
				peers = append(peers, a)
			}
		}
	}
	return peers
}

func speaksIPv4(host *underlay.Host, settings *config.Interface, peers []netip.Addr) bool {
	if len(settings.Bind) == 0 {
		_, ok := firstRoute(host, peers, true)
		return ok
	}
	is4 := func(a underlay.Address) bool { return a.IP().Is4() }
	return slices.ContainsFunc(settings.Bind, func(b config.Bind) bool {
		return b.Addr.Is4() || slices.ContainsFunc(host.OnDevice(b.Device), is4)
	})
}
