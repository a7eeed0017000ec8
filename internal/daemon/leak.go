package daemon

import (
	"fmt"
	"net/netip"
	"slices"

	"ipoibd/internal/config"
	"ipoibd/internal/linux/hostnet"
	"ipoibd/internal/linux/leak"
	"ipoibd/internal/member"
	"ipoibd/tun"
)

// A leakProtection installs, restores and removes the leak protection of one interface.
type leakProtection struct {
	name     string
	underlay leak.Underlay
	devices  []string         // every device that has carried the underlay, sorted
	changed  chan<- struct{}  // where to report that the firewall has changed
	watcher  *hostnet.Watcher // nil unless the protection is on
	kernel   *leak.Protection // nil unless the protection is on
	removed  bool             // the kernel is known to have no protection for the interface
}

func newLeakProtection(name string, changed chan<- struct{}) *leakProtection {
	return &leakProtection{name: name, changed: changed}
}

// refreshLeakProtection brings an interface's protection into line with the configuration.
func (d *daemon) refreshLeakProtection(link int) {
	settings := &d.Config.Interfaces[link]
	leaks := d.ifaces[link].leaks
	switch {
	case d.Config.ProtectsFromLeaks(settings):
		if err := leaks.install(leaks.policy(settings, d.ifaces[link].overlay.Subnets, d.Config.Port)); err != nil {
			d.problems.fail(fmt.Errorf("%s: cannot install leak protection: %w; it needs CAP_NET_ADMIN and nftables, and --no-leak-protection turns it off", settings.Name, err))
		}
	case d.problems.firstFatal() != nil:
		// A start that is about to fail leaves the earlier protection in place.
	default:
		if err := leaks.remove(); err != nil {
			d.problems.warn(fmt.Errorf("%s: cannot remove leak protection: %w", settings.Name, err))
		}
	}
}

// setUnderlay records the underlay that the plan has found. A device stays guarded when
// it no longer leads to a peer, because its neighbours can still send by it. Until the
// first one is known, as when no peer's name resolves, any device may be the underlay.
func (l *leakProtection) setUnderlay(host *hostnet.Snapshot, settings *config.Interface, plan *member.Plan) {
	l.underlay.Peers = slices.Clone(settings.Allow)
	for _, peer := range plan.Peers {
		l.underlay.Peers = append(l.underlay.Peers, netip.PrefixFrom(peer, peer.BitLen()))
	}
	if len(plan.Addresses) > 0 {
		l.underlay.Local = nil
	}
	for i := range plan.Addresses {
		l.underlay.Local = append(l.underlay.Local, plan.Addresses[i].IP())
		l.devices = append(l.devices, host.DevicesOf(&plan.Addresses[i])...)
	}
	slices.Sort(l.devices)
	l.devices = slices.Compact(l.devices)

	l.underlay.Devices = l.devices
	if len(l.devices) == 0 {
		l.underlay.Devices = slices.DeleteFunc(host.Devices(), func(name string) bool { return name == settings.Name })
	}
}

func (l *leakProtection) install(policy *leak.Policy) error {
	if l.watcher == nil {
		watcher, err := hostnet.WatchFirewall(l.changed)
		if err != nil {
			return err
		}
		l.watcher = watcher
		l.kernel = leak.New(l.name)
		l.removed = false
	}
	return l.kernel.Apply(policy)
}

func (l *leakProtection) policy(settings *config.Interface, subnets []netip.Prefix, port uint16) *leak.Policy {
	policy := &leak.Policy{Subnets: subnets, Routes: staticRoutes(settings.Routes), Underlay: l.underlay}
	policy.Underlay.Port = port
	return policy
}

func (l *leakProtection) remove() error {
	if l.removed {
		return nil
	}
	if err := l.Close(); err != nil {
		return err
	}
	_, err := leak.Remove(l.name)
	l.removed = err == nil
	return err
}

// Close stops watching the firewall. The protection stays in the kernel.
func (l *leakProtection) Close() error {
	watcher := l.watcher
	l.watcher = nil
	l.kernel = nil
	if watcher == nil {
		return nil
	}
	return watcher.Close()
}

// ProtectAfterFailure installs the leak protection that a configuration asks for,
// when its daemon cannot run. It does not touch an interface that has protection
// already, or that another daemon is using. It reports no error, because the
// caller has the one that the operator must fix first.
func ProtectAfterFailure(c *config.Config) {
	if c.ProbeOnly {
		return
	}
	inUse, err := tun.ListInUse()
	if err != nil {
		return
	}
	host, err := hostnet.Read()
	if err != nil {
		return
	}
	host.Port = c.Port
	for i := range c.Interfaces {
		settings := &c.Interfaces[i]
		if !c.ProtectsFromLeaks(settings) || slices.Contains(inUse, settings.Name) {
			continue
		}
		if installed, _ := leak.Installed(settings.Name); installed {
			continue
		}
		subnets := member.OverlayOf(settings, nil).Subnets
		if len(subnets)+len(settings.Routes) == 0 {
			continue // An empty table would make a later failed start skip this interface.
		}
		plan := member.PlanFor(host, settings, nil, nil)
		var protection leakProtection
		protection.setUnderlay(host, settings, &plan)
		_ = leak.New(settings.Name).Apply(protection.policy(settings, subnets, c.Port))
	}
}
