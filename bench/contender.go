package main

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"ipoibd/internal/testkit/lab"
)

// The contenders' names.
const (
	ipoibd    = "ipoibd"
	baseline  = "baseline"
	wireguard = "wireguard-go"
	nebula    = "nebula"
	relay     = "relay"
	vxlan     = "vxlan"
	bare      = "bare"
)

// A contender is one way to carry IP between hosts.
type contender struct {
	name    string
	binary  *string      // the path of an ipoibd, which is known once it is installed
	install func() error // may use the machine's network
	join    func(t *trial, n *network, h *lab.Host, peers []*lab.Host)
	address func(*lab.Host) netip.Addr
}

// runsIn reports whether a scenario measures the contender. The baseline runs wherever ipoibd does.
func (c contender) runsIn(s scenario) bool {
	name := c.name
	if name == baseline {
		name = ipoibd
	}
	return s.contenders == nil || slices.Contains(s.contenders, name)
}

// predates reports whether the contender is a baseline that is too old for a scenario.
func (c contender) predates(s scenario) bool {
	if c.name != baseline || s.needsFlag == "" {
		return false
	}
	help, err := exec.Command(*c.binary, "--help").Output()
	return err == nil && !strings.Contains(string(help), s.needsFlag)
}

// A network is a set of hosts that one contender has linked.
type network struct {
	address   func(*lab.Host) netip.Addr // where to reach a host through it
	processes []*lab.Process             // the hub's first; none for the kernel's own
	daemons   []*lab.Daemon              // the same processes, if they are ipoibds
}

// cpu returns the processor time that the network's processes have used.
func (n *network) cpu() (sum time.Duration) {
	for _, p := range n.processes {
		sum += p.CPU()
	}
	return sum
}

func contenders(o *options) []contender {
	all := []contender{{name: ipoibd, address: overlay, binary: &o.ipoibd, join: joinIPoIBD}}
	if o.baseline != "" {
		all = append(all, contender{name: baseline, binary: &o.baseline, address: overlay,
			install: func() error { return findBaseline(o) }, join: joinIPoIBD})
	}
	wg := wireguardIn(o.tools)
	return append(all,
		contender{name: wireguard, address: overlay, install: wg.install, join: wg.join},
		contender{name: nebula, address: overlay, install: nebulaDir(o.nebula).find, join: nebulaDir(o.nebula).join},
		contender{name: relay, address: overlay, join: joinRelay},
		contender{name: vxlan, address: overlay, join: joinVXLAN},
		contender{name: bare, address: underlay, join: func(*trial, *network, *lab.Host, []*lab.Host) {}})
}

func overlay(h *lab.Host) netip.Addr  { return h.Overlay4 }
func underlay(h *lab.Host) netip.Addr { return h.IPv4 }

func findIPoIBD(o *options) (err error) {
	if o.ipoibd != "" {
		if err := os.Setenv(lab.BinaryVariable, o.ipoibd); err != nil {
			return err
		}
	}
	o.ipoibd, err = lab.Build()
	return err
}

func findBaseline(o *options) error {
	if o.baseline != "release" {
		return nil
	}
	if err := os.Setenv("TOOLS", o.tools); err != nil {
		return err
	}
	releases, err := lab.Releases()
	if err == nil {
		o.baseline = releases[len(releases)-1].Binary
	}
	return err
}

func joinIPoIBD(t *trial, n *network, h *lab.Host, peers []*lab.Host) {
	var addresses []netip.Addr
	for _, peer := range peers {
		addresses = append(addresses, peer.IPv4)
	}
	d := h.StartDaemon(exec.Command(*t.contender.binary, append(h.Flags(addresses...), t.flags...)...))
	n.processes = append(n.processes, d.Process)
	n.daemons = append(n.daemons, d)
}

// linkMTU returns the MTU of a host's eth0.
func (t *trial) linkMTU(h *lab.Host) int {
	var link *net.Interface
	t.check(h.Do(func() (err error) {
		link, err = net.InterfaceByName("eth0")
		return err
	}))
	return link.MTU
}

func joinVXLAN(_ *trial, _ *network, h *lab.Host, peers []*lab.Host) {
	h.IP("link add name vx0 up type vxlan id 1 dstport 4789 dev eth0")
	h.IP("address add %s/24 dev vx0", h.Overlay4)
	for _, peer := range peers {
		h.Run("bridge", "fdb", "append", "00:00:00:00:00:00", "dev", "vx0", "dst", peer.IPv4.String())
	}
}
