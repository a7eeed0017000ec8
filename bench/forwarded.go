package main

import (
	"net/netip"

	"ipoibd/internal/testkit/lab"
)

// forwarded is traffic that only passes through the hosts, in packets of the
// containers' size however large the tunnel's MTU is.
func forwarded() scenario {
	const name = "tcp-forwarded"
	return scenario{
		name:       name,
		contenders: []string{ipoibd, wireguard, nebula, vxlan, bare}, // The relay takes no GSO packets.
		rows: []row{
			{name: name, title: "One TCP stream between containers at MTU 1500", unit: "Gbit/s",
				targets: append(timesWireguard(3.5), target{versus: vxlan}, target{versus: ipoibd, onRow: "tcp-1500"})},
			memoryRow(name),
		},
		run: func(t *trial) {
			a, b := lab.Pair(t, lab.Link{})
			n := t.connect(b, a)
			from, to := t.containerBehind(n, a, b), t.containerBehind(n, b, a)
			t.record(name, t.iperf(from, to, to.IPv4).wait().Rate/1e9)
			t.recordMemory(name, n.processes)
		},
	}
}

// containerBehind gives h a container, to which another host has a route through n.
func (t *trial) containerBehind(n *network, h, other *lab.Host) *lab.Host {
	c := h.Container(lab.Link{})
	subnet := netip.PrefixFrom(c.IPv4, 32)
	other.IP("route add %s via %s", subnet, n.address(h))
	if t.contender.name == wireguard {
		allowThroughWireguard(t, other, h, subnet)
	}
	return c
}
