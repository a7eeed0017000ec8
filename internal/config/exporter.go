package config

import "slices"

// settleProbeOnly decides whether the daemon is only an exporter. It is when told
// so, or when it has targets and not a word about an interface.
func (d *draft) settleProbeOnly(c *Config) error {
	some := func(has func(*draftInterface) bool) bool { return slices.ContainsFunc(d.interfaces, has) }
	if len(c.ProbeAllow) > 0 && !some(func(i *draftInterface) bool { return len(i.written) > 0 }) {
		c.ProbeOnly = true
	}
	at := origin{file: d.file}
	switch {
	case !c.ProbeOnly:
	case c.Metrics.Addr == "":
		return at.errorf("with no interface and metrics off there is nothing to do; give --metrics an address for /probe")
	case len(c.ProbeAllow) == 0 && !some(func(i *draftInterface) bool { return len(i.Peers) > 0 }):
		return at.errorf("/probe may ask nobody; name the targets with --probe-allow or --peer")
	case some(func(i *draftInterface) bool { return len(i.Addresses) > 0 }):
		c.Warnings = append(c.Warnings, "probe_only makes no interface, so the interface's addresses are not used")
	}
	return nil
}
