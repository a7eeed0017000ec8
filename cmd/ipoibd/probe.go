package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/hostnet"
	"ipoibd/internal/probe"
	"ipoibd/roce"
)

type probeCmd struct {
	Target           string                                                                                                                                                                                                                                                                                                                                   `arg:"" name:"overlay-ip" help:"The other host's address on the IPoIB link."`
	config.LinkFlags `embed:"" set:"addr=The probe's own address on the link. Use a spare one." set:"peer=Underlay address of the host to probe." set:"allow=Ignored: the probe hears only its peer." set:"group=Multicast group in which to ask again if the peer ignores unicast ARP or ND." set:"qpn=First UD QPN that the probe uses (default: random)."` //nolint:staticcheck // kong takes a set tag for each variable.

	JSON  bool   `help:"Print the report as JSON."`
	JUnit string `name:"junit" placeholder:"FILE" help:"Also write the report as JUnit XML."`
	Pcap  string `placeholder:"FILE" help:"Write every packet sent and received to a pcap file."`
}

func (*probeCmd) Help() string {
	return `Plays an RFC 4755 peer toward the host that --peer names, under the overlay
address that --addr gives, and prints a line per check. Needs no TUN and no
root. Exits 1 if a check fails.

It needs the UDP port. Beside a running daemon, --bind a second address that the
peer lets in, and use a spare --addr. Linux's driver is found only with --group.

Examples:
  ipoibd probe --addr 198.51.100.1/24 --peer 192.0.2.2 198.51.100.2
  ipoibd probe --addr 198.51.100.99/24 --bind 192.0.2.99 --peer 192.0.2.2 \
      --junit probe.xml --pcap probe.pcap 198.51.100.2`
}

func (c *probeCmd) Run(ctx context.Context) error {
	host, err := hostnet.Read()
	if err != nil {
		return err
	}
	plan, local, err := c.plan(ctx, host)
	if err != nil {
		return err
	}
	socket, err := probe.Listen(local, plan.Port, plan.Group)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("UDP port %d is taken on %v: stop ipoibd, or --bind a second address that the peer lets in "+
			"(if rxe or a RoCE NIC owns the port, probe from another host)", plan.Port, plan.Local)
	}
	if err != nil {
		return err
	}
	defer socket.Close()
	plan.SourcePort = socket.SourcePort()
	if owner, ok := host.Find(plan.Addr); ok {
		fmt.Fprintf(os.Stderr, "ipoibd: warning: %v is in use on %s, and the peer will send its traffic to the probe; "+
			"a spare --addr avoids that\n", plan.Addr, owner.Device)
	}

	report, err := c.probe(ctx, socket, plan)
	if err == nil && !report.OK {
		return errReported
	}
	return err
}

// probe runs the checks and writes every output. The files are made first, so
// that a wrong path costs no run.
func (c *probeCmd) probe(ctx context.Context, wire probe.Wire, plan probe.Config) (_ *probe.Report, err error) {
	junit, closeJUnit, err := createOutput("--junit", c.JUnit)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, closeJUnit()) }()
	pcap, closePcap, err := createOutput("--pcap", c.Pcap)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, closePcap()) }()

	plan.Capture = pcap
	if !c.JSON {
		fmt.Printf("Probing %v at %v, as %v at %v\n", plan.Target, plan.Peer, plan.Addr, plan.Local)
		plan.Progress = func(r probe.Result) { fmt.Println(r) }
	}
	// A buffered writer keeps its first error, so closing reports a failed write.
	report, _ := probe.Run(ctx, wire, plan)
	if junit != nil {
		_ = report.WriteJUnit(junit)
	}
	if c.JSON {
		return report, printJSON(report)
	}
	_, err = fmt.Println(report.Summary())
	return report, err
}

// createOutput returns a buffered file, or nil if the flag was not given.
func createOutput(flag, path string) (w io.Writer, done func() error, err error) {
	if path == "" {
		return nil, func() error { return nil }, nil
	}
	f, err := os.Create(path)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", flag, err)
	}
	buffered := bufio.NewWriter(f)
	return buffered, func() error {
		if err := errors.Join(buffered.Flush(), f.Close()); err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
		return nil
	}, nil
}

func probeUsage(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// plan turns the flags into one peer, and one local address to reach it from.
func (c *probeCmd) plan(ctx context.Context, host *hostnet.Snapshot) (plan probe.Config, local hostnet.Address, err error) {
	target, err := netip.ParseAddr(c.Target)
	if target = target.Unmap().WithZone(""); err != nil || target.IsMulticast() || target.IsUnspecified() {
		return plan, local, probeUsage("%q is not a host's IP address; give the peer's address on the IPoIB link, such as 198.51.100.2", c.Target)
	}
	if len(c.Peer) == 0 && c.Config == "" {
		return plan, local, probeUsage("no peer to probe; give --peer with the underlay address of the host that has %v", target)
	}
	cfg, err := loadConfig(ctx, config.Flags{LinkFlags: c.LinkFlags})
	if err != nil {
		return plan, local, err
	}
	link, addr, err := probeLink(cfg.Interfaces, target)
	if err != nil {
		return plan, local, err
	}
	peer, local, err := probePath(ctx, host, link)
	if err != nil {
		return plan, local, err
	}
	plan = probe.Config{
		Local: local.IP().WithZone(""), Peer: peer.WithZone(""), Addr: addr, Target: target, Group: link.Group,
		Port: cfg.Port, PKey: link.PKey, QKey: link.QKey, QPN: link.QPN, DSCP: uint8(cfg.DSCP),
		MTU: cmp.Or(link.MTU, config.MaxMTU), PathMTU: roce.PathMTUFor(local.MTU), Seed: rand.Uint64(),
	}
	if plan.PathMTU == 0 {
		return plan, local, fmt.Errorf("the MTU of %s is %d, too small for RoCE; raise it", local.Device, local.MTU)
	}
	if link.Group.IsValid() && link.Group.Is4() != peer.Is4() {
		return plan, local, probeUsage("--group %v and --peer %v differ in IP version; give a group of the peer's", link.Group, peer)
	}
	return plan, local, nil
}

// probeLink returns the interface and the address to speak to target from: one
// in its subnet, or else any of its IP version.
func probeLink(links []config.Interface, target netip.Addr) (link config.Interface, addr netip.Addr, err error) {
	for _, l := range links {
		for _, p := range l.Addresses {
			switch {
			case p.Addr() == target:
				return link, addr, probeUsage("%v is the probe's own --addr; name the other host's address on the IPoIB link", target)
			case p.Contains(target):
				return l, p.Addr(), nil
			case p.Addr().Is4() == target.Is4() && !addr.IsValid():
				link, addr = l, p.Addr()
			}
		}
	}
	if !addr.IsValid() {
		return link, addr, probeUsage("the probe needs an address of its own; give --addr with a spare one in the subnet of %v", target)
	}
	return link, addr, nil
}

// probePath returns the link's one peer, and the local address that reaches it.
func probePath(ctx context.Context, host *hostnet.Snapshot, link config.Interface) (peer netip.Addr, local hostnet.Address, err error) {
	var others [][]netip.Addr // the addresses of each
	for _, p := range link.Peers {
		addrs, err := lookUpPeer(ctx, p)
		if err != nil {
			return peer, local, err
		}
		isOwn := func(a netip.Addr) bool {
			_, found := host.Find(a)
			return found || p.Name != "" && a.IsLoopback() // as Debian lists a host's own name
		}
		// A host skips itself in a list, but may probe a daemon that it runs.
		if len(link.Peers) == 1 || !slices.ContainsFunc(addrs, isOwn) {
			others = append(others, addrs)
		}
	}
	if len(others) != 1 {
		return peer, local, probeUsage("the probe speaks to one host, and %d others are listed; give one --peer", len(others))
	}
	for _, peer = range others[0] {
		if local, err = probeSource(host, link.Bind, peer); err == nil {
			break
		}
	}
	if err == nil && local.IP().WithZone("") == peer.WithZone("") {
		err = probeUsage("--peer %v is the probe's own address; name another host, or --bind a second address", peer)
	}
	return peer, local, err
}

func lookUpPeer(ctx context.Context, p config.Peer) ([]netip.Addr, error) {
	if p.Addr.IsValid() {
		return []netip.Addr{p.Addr}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", p.Name)
	if err != nil {
		return nil, fmt.Errorf("%w; give --peer as an IP address", err)
	}
	for i, a := range addrs {
		addrs[i] = a.Unmap()
	}
	return addrs, nil
}

func probeSource(host *hostnet.Snapshot, binds []config.Bind, peer netip.Addr) (hostnet.Address, error) {
	routed, reachable := host.Toward(peer)
	if len(binds) == 0 {
		if !reachable {
			return routed, fmt.Errorf("no route to %v; add one, or --bind the address to send from", peer)
		}
		return routed, nil
	}
	var bound []hostnet.Address
	for _, b := range binds {
		if b.Device != "" {
			bound = append(bound, host.OnDevice(b.Device)...)
		} else if a, ok := host.Find(b.Addr); ok {
			bound = append(bound, a)
		}
	}
	for _, fits := range []func(hostnet.Address) bool{
		func(a hostnet.Address) bool { return reachable && a.IP() == routed.IP() },
		func(a hostnet.Address) bool { return a.Prefix.Contains(peer.WithZone("")) },
		func(a hostnet.Address) bool { return a.IP().Is4() == peer.Is4() },
	} {
		if i := slices.IndexFunc(bound, fits); i >= 0 {
			return bound[i], nil
		}
	}
	return routed, fmt.Errorf("--bind %v names no address of this host that can reach %v; 'ip addr' lists them", binds[0], peer)
}
