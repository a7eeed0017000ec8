package main

import (
	"net/netip"

	"ipoibd/internal/lab"
)

func routingScenarios() []scenario { return []scenario{newFlows()} }

// newFlows compares a stream beside packets that each need a next hop with one
// beside as many that share theirs.
func newFlows() scenario {
	const name, control, perSecond = "new-flows", "old-flows", 10_000
	return scenario{
		name: name, contenders: []string{ipoibd},
		rows: []row{
			{name: control, title: "One TCP stream beside 10,000 packets a second of one flow", unit: "Gbit/s"},
			{name: name, title: "One TCP stream beside 10,000 new flows a second", unit: "Gbit/s",
				targets: []target{{atLeast: 0.9, versus: ipoibd, onRow: control}}},
		},
		run: func(t *trial) {
			a, b := lab.Pair(t, lab.Link{})
			n := t.connect(b, a)
			a.IP("route add 10.0.0.0/8 via %s", n.address(b))
			for _, load := range [][2]string{{control, "10.0.0.1/32"}, {name, "10.0.0.0/8"}} {
				flood := a.Flood(netip.MustParsePrefix(load[1]), 16, perSecond)
				t.record(load[0], t.iperf(a, b, n.address(b)).wait().Rate/1e9)
				flood.Stop()
			}
		},
	}
}
