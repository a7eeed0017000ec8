package config

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Load reads the file that the flags name, if any, applies the flags on top of it
// and validates the result. Every error is, or wraps, an *Error.
func Load(flags Flags) (Config, error) {
	d := newDraft(flags.Config)
	if flags.Config != "" {
		text, err := readFile(flags.Config)
		if err != nil {
			return Config{}, origin{file: flags.Config}.errorf("%w", err)
		}
		if err := d.applyYAML(text); err != nil {
			return Config{}, err
		}
	}
	return d.finish(flags)
}

// draft is a configuration while it is being read.
type draft struct {
	document
	raw        rawValues
	device     Config
	shared     draftInterface // top-level settings, which the interfaces inherit
	interfaces []*draftInterface
}

// A draftInterface is an interface while it is being read. It records where each
// key was written, to decide what is inherited and to give line numbers in errors.
type draftInterface struct {
	Interface
	start   origin
	written map[string]origin
}

func newDraft(file string) *draft {
	return &draft{document: document{file: file}, raw: rawValues{}, device: Default(), shared: draftInterface{written: map[string]origin{}}}
}

func (d *draft) addInterface(start origin) *draftInterface {
	i := &draftInterface{
		Interface: DefaultInterface(fmt.Sprintf("ib%d", len(d.interfaces))),
		start:     start,
		written:   map[string]origin{},
	}
	d.interfaces = append(d.interfaces, i)
	return i
}

func (i *draftInterface) has(key string) bool {
	_, ok := i.written[key]
	return ok
}

// at returns where key was written, or else where the interface starts.
func (i *draftInterface) at(key string) origin {
	if o, ok := i.written[key]; ok {
		return o
	}
	return i.start
}

// finish applies inheritance, the flags and the defaults, and validates the result.
func (d *draft) finish(flags Flags) (Config, error) {
	if len(d.interfaces) == 0 {
		d.addInterface(origin{file: d.file})
	}
	for _, i := range d.interfaces {
		i.inherit(&d.shared)
	}
	if err := d.applyFlags(flags); err != nil {
		return Config{}, err
	}
	c := d.device
	if err := d.raw.checkPorts(c.Port); err != nil {
		return Config{}, err
	}
	c.Warnings = append(d.indentWarnings(), d.raw.warnings()...)
	if err := d.decideProbeOnly(&c); err != nil {
		return Config{}, err
	}
	fileErr := c.loadKeys(d.raw)
	for n, i := range d.interfaces {
		if i.Mode == Datagram && !i.has("mtu") {
			i.MTU = 0
		}
		if i.Mode == Connected && i.MTU == 0 {
			i.MTU = MaxMTU
		}
		if len(i.Bind) == 0 && !i.ListsHosts() && !flags.NoUnderlay && !c.ProbeOnly {
			return Config{}, i.missingUnderlay()
		}
		if err := i.validate(d.interfaces[:n]); err != nil {
			return Config{}, err
		}
		fileErr = cmp.Or(fileErr, i.loadHosts())
		if i.Hosts != nil {
			c.Warnings = append(c.Warnings, i.Hosts.Warnings...)
		}
		c.Interfaces = append(c.Interfaces, i.Interface)
		c.Warnings = append(c.Warnings, i.gatewayWarnings()...)
	}
	if fileErr != nil {
		return Config{}, &ReferencedFileError{Config: c, err: fileErr}
	}
	return c, nil
}

func (i *draftInterface) inherit(shared *draftInterface) {
	for _, s := range interfaceSettings {
		if shared.has(s.key) && !i.has(s.key) {
			s.copy(&i.Interface, &shared.Interface)
			i.written[s.key] = shared.at(s.key)
		}
	}
}

func (d *draft) applyFlags(flags Flags) error {
	given := flags.byKey()
	if len(flags.Peer) > 0 && onlySeparators(strings.Join(flags.Peer, "")) {
		return origin{key: "--peer"}.errorf("is empty; give another host's address, or to let in every host on the underlay's subnet, give --bind and no --peer (in a file, `peers: []`)")
	}
	for _, s := range deviceSettings {
		if texts := given[s.key]; len(texts) > 0 {
			d.raw[s.key] = s.flagValues(texts)
			if err := s.assign(&d.device, s.flagValues(texts)); err != nil {
				return err
			}
		}
	}
	for _, s := range interfaceSettings {
		texts := given[s.key]
		if len(texts) == 0 {
			continue
		}
		d.raw[s.key] = s.flagValues(texts)
		at := origin{key: s.flag()}
		if s.traits&distinct != 0 && len(d.interfaces) > 1 {
			return at.errorf("%s has %d interfaces, and this cannot apply to all; set %s in the file", d.file, len(d.interfaces), s.key)
		}
		for _, i := range d.interfaces {
			if err := s.assign(&i.Interface, s.flagValues(texts)); err != nil {
				return err
			}
			i.written[s.key] = at
		}
	}
	return nil
}

// byKey returns the text of each flag under its key in the file.
func (f Flags) byKey() map[string][]string {
	given := map[string][]string{"addresses": f.Addr, "peers": f.Peer, "bind": f.Bind, "allow": f.Allow, "probe_allow": f.ProbeAllow}
	for key, text := range map[string]*string{
		"group": f.Group, "mtu": f.MTU, "pkey": f.PKey, "qkey": f.QKey, "qpn": f.QPN, "port": f.Port,
		"dscp": f.DSCP, "name": f.Name, "mode": f.Mode, "connections": f.Connections, "workers": f.Workers,
		"cnp_dscp": f.CNPDSCP, "priority": f.Priority, "max_rate": f.MaxRate, "metrics": f.Metrics,
		"log_level": f.LogLevel, "log_format": f.LogFormat, "key_file": f.KeyFile, "encryption": f.Encryption,
		"busy_poll": f.BusyPoll, "hosts_file": f.HostsFile, "host_key_file": f.HostKeyFile,
	} {
		if text != nil {
			given[key] = []string{*text}
		}
	}
	for key, on := range map[string]*bool{
		"gso": f.GSO, "probe_only": f.ProbeOnly, "persist": f.Persist, "leak_protection": f.LeakProtection,
	} {
		if on != nil {
			given[key] = []string{strconv.FormatBool(*on)}
		}
	}
	return given
}

func (i *draftInterface) missingUnderlay() error {
	if i.start.file == "" {
		return i.start.errorf("no underlay to run on; give --peer with another host's address, --bind with this host's, --hosts-file, or --config")
	}
	return i.start.errorf("%s has no underlay to run on; set peers to the other hosts' addresses, or bind to this host's", i.Name)
}

// validate checks the interface's settings against each other, and against the earlier interfaces.
func (i *draftInterface) validate(earlier []*draftInterface) error {
	if err := i.checkHostsFileIsAlone(); err != nil {
		return err
	}
	const ipv6MinMTU = 1280
	for _, p := range i.Addresses {
		if p.Addr().Is6() && i.MTU != 0 && i.MTU < ipv6MinMTU {
			return i.at("mtu").errorf("%d is too small for the IPv6 address %s; use at least %d", i.MTU, p, ipv6MinMTU)
		}
	}
	if slices.Contains(i.Bind, Bind{Device: i.Name}) {
		return i.at("bind").errorf("%s is the interface that ipoibd makes; bind to the Ethernet device below it", i.Name)
	}
	for _, other := range earlier {
		switch {
		case other.Name == i.Name:
			return i.at("name").errorf("two interfaces are called %s; give each its own name", i.Name)
		case i.HostsFile != "" && other.HostsFile == i.HostsFile:
			return i.at("hosts_file").errorf("%s and %s would take the same addresses from one hosts file; give each its own", other.Name, i.Name)
		case i.QPN != 0 && other.QPN == i.QPN:
			return i.at("qpn").errorf("%s and %s have the same QPN; change one, or leave both out", other.Name, i.Name)
		case other.PKey.Partition() == i.PKey.Partition() && shareUnderlay(other.Bind, i.Bind):
			return i.at("pkey").errorf("%s and %s are in the same partition on the same underlay; give one another pkey or another bind", other.Name, i.Name)
		}
	}
	return nil
}

// shareUnderlay reports whether two bind lists have an item in common, or are both empty.
func shareUnderlay(a, b []Bind) bool {
	return len(a)+len(b) == 0 || slices.ContainsFunc(a, func(x Bind) bool { return slices.Contains(b, x) })
}
