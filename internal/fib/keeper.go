package fib

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/netwatch"
)

// Protocol signs the routes and addresses that we add. No routing daemon has it.
const Protocol = 79

// metric6 is what the kernel takes an IPv6 metric of 0 for.
const metric6 = 1024

// Static is a configured route of the main table.
type Static struct {
	To     netip.Prefix
	Via    []netip.Addr // none if To is on the link
	Metric int
}

// Rivals reports whether the kernel has room for only one of two routes.
func (s Static) Rivals(o Static) bool { return s.slot() == o.slot() }

// A slot is what the kernel tells routes apart by.
type slot struct {
	to     netip.Prefix
	metric int
}

func (s Static) slot() slot {
	if s.Metric == 0 && s.To.Addr().Is6() {
		return slot{s.To, metric6}
	}
	return slot{s.To, s.Metric}
}

// A Keeper keeps the static routes of one device. It touches no route that
// lacks our signature.
type Keeper struct {
	netlink *netlink.Handle
	device  int
	added   map[slot][]netip.Addr
}

// NewKeeper returns a keeper that has added nothing.
func NewKeeper(device int) (*Keeper, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	// This has the kernel filter dumps. An old one leaves that to the library.
	_ = handle.SetStrictCheck(true)
	return &Keeper{netlink: handle, device: device, added: map[slot][]netip.Addr{}}, nil
}

// Adopt takes charge of the routes that an earlier process left on the device.
func (k *Keeper) Adopt() error {
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		routes, err := netwatch.Dump(func() ([]netlink.Route, error) {
			return k.netlink.RouteListFiltered(family, &netlink.Route{Protocol: Protocol}, netlink.RT_FILTER_PROTOCOL)
		})
		if err != nil {
			return fmt.Errorf("list routes: %w", err)
		}
		for i := range routes {
			if s, ours := k.static(&routes[i]); ours {
				k.added[s.slot()] = s.Via
			}
		}
	}
	return nil
}

// Keep makes the wanted routes the only ones of ours, and puts back any that is
// gone. It returns an error for each that the kernel will not have at present.
func (k *Keeper) Keep(wanted []Static) (errs []error) {
	kept := make(map[slot]bool, len(wanted))
	for _, s := range wanted {
		kept[s.slot()] = true
		if err := k.add(s); err != nil {
			errs = append(errs, explain(s, err))
		}
	}
	for at := range k.added {
		if !kept[at] {
			if err := k.remove(at); err != nil {
				errs = append(errs, fmt.Errorf("cannot remove the route to %s: %w", at.to, err))
			}
		}
	}
	return errs
}

func (k *Keeper) add(s Static) error {
	via, ours := k.added[s.slot()]
	add := k.netlink.RouteAdd
	if ours && !slices.Equal(via, s.Via) {
		add = k.netlink.RouteReplace
	}
	err := add(k.route(s))
	if err == nil || ours && errors.Is(err, unix.EEXIST) {
		k.added[s.slot()] = s.Via
		return nil
	}
	return err
}

func (k *Keeper) remove(at slot) error {
	route := k.route(Static{To: at.to, Metric: at.metric})
	route.Scope = unix.RT_SCOPE_NOWHERE // which matches any
	if len(k.added[at]) > 1 {
		route.LinkIndex = 0 // or IPv6 would not match a multipath route
	}
	if err := k.netlink.RouteDel(route); err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.ENODEV) {
		return err
	}
	delete(k.added, at)
	return nil
}

func explain(s Static, err error) error {
	fix := ""
	switch {
	case errors.Is(err, unix.EEXIST):
		fix = "; remove the other route, or give this one another metric"
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH):
		fix = "; waiting for the interface to have an address in the gateway's subnet"
	}
	return fmt.Errorf("cannot add the route to %s: %w%s", s.To, err, fix)
}

func (k *Keeper) route(s Static) *netlink.Route {
	to := s.To.Addr()
	r := &netlink.Route{
		Dst:      &net.IPNet{IP: to.AsSlice(), Mask: net.CIDRMask(s.To.Bits(), to.BitLen())},
		Priority: s.Metric, Protocol: Protocol,
	}
	for _, gateway := range s.Via {
		hop := &netlink.NexthopInfo{LinkIndex: k.device, Gw: gateway.AsSlice()}
		if gateway.Is4() != to.Is4() {
			hop.Gw, hop.Via = nil, &netlink.Via{AddrFamily: unix.AF_INET6, Addr: gateway.AsSlice()}
		}
		r.MultiPath = append(r.MultiPath, hop)
	}
	switch hops := r.MultiPath; len(hops) {
	case 0:
		r.LinkIndex, r.Scope = k.device, unix.RT_SCOPE_LINK
	case 1:
		r.LinkIndex, r.Gw, r.Via, r.MultiPath = k.device, hops[0].Gw, hops[0].Via, nil
	}
	return r
}

// static is the reverse of route. It reports whether r leaves by our device.
func (k *Keeper) static(r *netlink.Route) (s Static, ours bool) {
	to, _ := netip.AddrFromSlice(r.Dst.IP)
	bits, _ := r.Dst.Mask.Size()
	s = Static{To: netip.PrefixFrom(to.Unmap(), bits), Metric: r.Priority}
	hops := r.MultiPath
	if len(hops) == 0 {
		hops = []*netlink.NexthopInfo{{LinkIndex: r.LinkIndex, Gw: r.Gw, Via: r.Via}}
	}
	for _, hop := range hops {
		ip := hop.Gw
		if via, ok := hop.Via.(*netlink.Via); ok && via != nil {
			ip = via.Addr
		}
		if gateway, ok := netip.AddrFromSlice(ip); ok {
			s.Via = append(s.Via, gateway.Unmap())
		}
	}
	return s, hops[0].LinkIndex == k.device
}

// Close leaves the routes as they are.
func (k *Keeper) Close() { k.netlink.Close() }
