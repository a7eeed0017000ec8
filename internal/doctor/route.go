package doctor

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"ipoibd/internal/config"
	"ipoibd/internal/underlay"
)

// checkUnderlay finds the addresses that an interface would use, as the daemon
// does, and checks the way to each peer.
func (e *exam) checkUnderlay(ctx context.Context, i config.Interface) {
	if len(i.Bind)+len(i.Peers) == 0 {
		e.surveyUnderlay()
		return
	}
	for _, b := range i.Bind {
		e.checkBind(b)
	}
	hasSource, reachable := map[int]bool{}, 0 // one source for each IP version
	for _, peer := range e.resolve(ctx, i.Peers) {
		if self, ok := e.host.Find(peer); ok {
			if len(i.Bind) == 0 {
				e.use(self) // the others let in the address that the list names
			}
			continue
		}
		from, routed := e.host.Toward(peer)
		if routed && len(i.Bind) == 0 && !hasSource[peer.BitLen()] {
			hasSource[peer.BitLen()] = true
			e.use(from)
		}
		if e.checkRoute(i, peer, from, routed) {
			reachable++
		}
	}
	if reachable > 0 {
		e.ok("routes", "peers of %s with a route outside the tunnel: %d", i.Name, reachable)
	}
}

func (e *exam) surveyUnderlay() {
	e.survey = true
	for _, link := range e.links {
		if attrs := link.Attrs(); attrs.EncapType == "ether" {
			for _, a := range e.host.OnDevice(attrs.Name) {
				if a.Up && !a.IP().IsLinkLocalUnicast() {
					e.underlay = append(e.underlay, a)
				}
			}
		}
	}
	for _, a := range e.devices() {
		e.ok("underlay", "%s on %s is up", a.IP(), a.Device)
	}
	if len(e.underlay) == 0 {
		e.report("underlay", Warn, "no Ethernet device is up with an address", "configure one; the daemon waits for it")
	}
}

func (e *exam) checkBind(b config.Bind) {
	const check, fix = "underlay", "compare --bind with ip address; the daemon waits for it to appear"
	if b.Device == "" {
		if a, ok := e.host.Find(b.Addr); ok {
			e.use(a)
		} else {
			e.report(check, Fail, fmt.Sprintf("no device has the address %s", b.Addr), fix)
		}
		return
	}
	if !e.host.HasDevice(b.Device) {
		e.report(check, Fail, "there is no device "+b.Device, fix)
		return
	}
	addresses := e.host.OnDevice(b.Device)
	if len(addresses) == 0 {
		e.report(check, Fail, b.Device+" has no address", fix)
	}
	for _, a := range addresses {
		e.use(a)
	}
}

func (e *exam) use(a underlay.Address) {
	e.underlay = append(e.underlay, a)
	if a.Up {
		e.ok("underlay", "%s on %s is up", a.IP(), a.Device)
	} else {
		e.report("underlay", Fail, a.Device+" is down, or has no carrier", "ip link set "+a.Device+" up, and check its cable")
	}
}

func (e *exam) resolve(ctx context.Context, peers []config.Peer) (addresses []netip.Addr) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for _, p := range peers {
		if p.Name == "" {
			addresses = append(addresses, p.Addr)
			continue
		}
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", p.Name)
		if err != nil {
			e.report("routes", Fail, err.Error(), "add "+p.Name+" to DNS or /etc/hosts, or give its address")
			continue
		}
		// The resolver puts a reachable address first. A host's own name often
		// stands for a loopback address, which the daemon passes over.
		if i := slices.IndexFunc(found, func(a netip.Addr) bool { return !a.IsLoopback() }); i >= 0 {
			addresses = append(addresses, found[i].Unmap())
		}
	}
	return addresses
}

// checkRoute reports whether packets for peer leave by the underlay, now and
// once the interface has its addresses.
func (e *exam) checkRoute(i config.Interface, peer netip.Addr, from underlay.Address, routed bool) bool {
	const check = "routes"
	onLink := routed && from.Prefix.Contains(peer.WithZone(""))
	for _, overlay := range i.Addresses {
		if overlay.Contains(peer) && (!onLink || from.Prefix.Bits() <= overlay.Bits()) {
			e.report(check, Fail, fmt.Sprintf("routing loop: peer %s lies in %s, the subnet of %s itself", peer, overlay.Masked(), i.Name),
				"give --peer the other host's Ethernet address, and --addr a subnet that the underlay does not use")
			return false
		}
	}
	tunnel := e.tunnelToward(peer)
	pin := fmt.Sprintf("ip route add %s via GATEWAY dev DEVICE", peer)
	switch {
	case tunnel != "" && routed:
		e.report(check, Warn, fmt.Sprintf("routing loop avoided: the route to peer %s leads into %s, so the daemon uses %s, where a strict rp_filter drops the replies", peer, tunnel, from.Device), pin)
	case tunnel != "":
		e.report(check, Fail, fmt.Sprintf("routing loop: the only route to peer %s leads into %s", peer, tunnel), pin)
	case !routed:
		e.report(check, Fail, fmt.Sprintf("there is no route to peer %s", peer), "check the address, or "+pin)
	default:
		return true
	}
	return false
}

// tunnelToward names our interface that the kernel would route peer into, if any.
func (e *exam) tunnelToward(peer netip.Addr) string {
	routes, _ := netlink.RouteGet(peer.AsSlice()) // no route is no loop
	for _, link := range e.links {
		if e.isOurs(link) && slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.LinkIndex == link.Attrs().Index }) {
			return link.Attrs().Name
		}
	}
	return ""
}
