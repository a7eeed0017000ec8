package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/testkit/lab"
)

const pingInterval = 5 * time.Millisecond

var (
	allAnswered = []target{{atLeast: 100}}
	smallDaemon = []target{{atMost: 64}}
)

func clusterScenarios() []scenario {
	return append([]scenario{
		allPairs("cluster-100", 100, listed, 15*time.Second),
		allPairs("cluster-100-multicast", 100, discovered, 15*time.Second),
		allPairs("hostkey-cluster-100", 100, byHostKeys, 20*time.Second),
		hostKeyStream(),
		onlyIfNamed(allPairs("cluster-250", 250, listed, time.Minute)),
		onlyIfNamed(allPairs("cluster-250-multicast", 250, discovered, time.Minute)),
		busyPeers(), deadHosts(), sweep(), scrapers(),
	}, mpiScenarios()...)
}

func onlyIfNamed(s scenario) scenario {
	s.rows[0].title += " (run only by name)"
	s.onlyByName = true
	return s
}

// A membership is how the hosts of a cluster know of each other.
type membership string

const (
	listed     membership = "one peer list"
	discovered membership = "multicast discovery"
	byHostKeys membership = "a hosts file and host keys"
)

// joinCluster starts the trial's contender on all the hosts at once. Without
// peers it uses multicast. For VXLAN it returns no daemons.
func (t *trial) joinCluster(hosts []*lab.Host, peers []netip.Addr) (device string, daemons []*lab.Daemon) {
	if t.contender.name != vxlan {
		return "ib0", lab.StartDaemons(*t.contender.binary, hosts, peers, t.flags...)
	}
	for _, h := range hosts {
		h.Netlink("eth0", func(nl *netlink.Handle, eth0 netlink.Link) error {
			vx := &netlink.Vxlan{LinkAttrs: netlink.NewLinkAttrs(), VxlanId: 1, Port: 4789, VtepDevIndex: eth0.Attrs().Index, Learning: true}
			vx.Name = "vx0"
			vx.Flags = net.FlagUp
			if peers == nil {
				vx.Group = net.IPv4(239, 192, 0, 1)
			}
			if err := nl.LinkAdd(vx); err != nil {
				return err
			}
			err := nl.AddrAdd(vx, &netlink.Addr{IPNet: &net.IPNet{IP: h.Overlay4.AsSlice(), Mask: net.CIDRMask(24, 32)}})
			for _, peer := range peers {
				if peer != h.IPv4 {
					err = errors.Join(err, nl.NeighAppend(&netlink.Neigh{LinkIndex: vx.Index, Family: unix.AF_BRIDGE,
						State: netlink.NUD_PERMANENT, Flags: netlink.NTF_SELF, HardwareAddr: make(net.HardwareAddr, 6), IP: peer.AsSlice()}))
				}
			}
			return err
		})
	}
	return "vx0", nil
}

func (t *trial) recordLargest(row string, daemons []*lab.Daemon) {
	largest := 0
	for _, d := range daemons {
		_, peak := d.Memory()
		largest = max(largest, peak)
	}
	if largest > 0 {
		t.record(row, float64(largest)/(1<<20))
	}
}

// pingBeside opens a connection from a to b, and pings over it while a load runs.
func (t *trial) pingBeside(a, b *lab.Host, start func() *lab.Load) (pings lab.Pings, donePerSecond float64) {
	lab.Eventually(t, 30*time.Second, func() error { return a.PingWithin(b.Overlay4, 100, time.Second) })
	load := start()
	defer load.Stop()
	time.Sleep(warmUp)
	before := load.Done()
	began := time.Now()
	pings = a.PingSeries(b.Overlay4, pingInterval, t.length())
	if load.Done() == before {
		t.Fatalf("the load got nothing done")
	}
	return pings, float64(load.Done()-before) / time.Since(began).Seconds()
}

func percentAnswered(p lab.Pings) float64 { return 100 * float64(len(p.RTTs)) / float64(p.Sent) }

func allPairs(name string, hosts int, m membership, goal time.Duration) scenario {
	title := fmt.Sprintf("%d hosts with %s all ping each other: ", hosts, m)
	limit := 2 * goal
	contenders := []string{ipoibd, vxlan}
	needsFlag := ""
	if m == byHostKeys {
		contenders = []string{ipoibd}
		needsFlag = hostKeyFlag
	}
	return scenario{
		name: name,
		rows: []row{
			{name: name, title: title + fmt.Sprintf("time until all have answered, or %.0f", limit.Seconds()), unit: "s", targets: []target{{atMost: goal.Seconds()}}},
			{name: name + "-silent", title: title + "pairs without an answer by then", unit: "pairs"},
			{name: name + "-memory", title: title + "peak memory of the largest daemon", unit: "MiB", targets: smallDaemon},
		},
		contenders: contenders,
		needsFlag:  needsFlag,
		run: func(t *trial) {
			c := lab.NewCluster(t, hosts)
			var daemons []*lab.Daemon
			switch m {
			case listed:
				_, daemons = t.joinCluster(c.Hosts, c.Listed(0))
			case discovered:
				_, daemons = t.joinCluster(c.Hosts, nil)
			case byHostKeys:
				daemons = t.joinByHostKeys(c.Hosts)
			}
			answered, took := lab.PingAll(c.Hosts, limit)
			t.record(name, took.Seconds())
			t.record(name+"-silent", float64(hosts*(hosts-1)-answered))
			t.recordLargest(name+"-memory", daemons)
		},
	}
}

func busyPeers() scenario {
	const name = "cluster-busy"
	return scenario{
		name: name,
		rows: []row{
			{name: name + "-memory", title: "TCP both ways with 100 peers at once: peak memory", unit: "MiB", targets: smallDaemon},
			{name: name, title: "TCP both ways with 100 peers at once: sum", unit: "Gbit/s"},
		},
		contenders: []string{ipoibd, vxlan},
		run: func(t *trial) {
			c := lab.NewCluster(t, 101)
			hub, others := c.Hosts[0], c.Hosts[1:]
			t.joinCluster(others, []netip.Addr{hub.IPv4})
			_, daemons := t.joinCluster(c.Hosts[:1], c.Listed(0))
			load := hub.Exchange(others)
			began := time.Now()
			time.Sleep(t.length())
			t.recordLargest(name+"-memory", daemons)
			t.record(name, 8e-9*float64(load.Done())/time.Since(began).Seconds())
		},
	}
}

func deadHosts() scenario {
	const name = "cluster-dead"
	return scenario{
		name:       name,
		rows:       []row{{name: name, title: "60 listed hosts off, 50 broadcasts a second: pings answered", unit: "%", targets: allAnswered}},
		contenders: []string{ipoibd, vxlan},
		run: func(t *trial) {
			c := lab.NewCluster(t, 2)
			t.joinCluster(c.Hosts, c.Listed(60))
			pings, _ := t.pingBeside(c.Hosts[0], c.Hosts[1], func() *lab.Load { return c.Hosts[0].Broadcast(50) })
			t.record(name, percentAnswered(pings))
		},
	}
}

func sweep() scenario {
	const name = "cluster-sweep"
	return scenario{
		name:       name,
		rows:       []row{{name: name, title: "30 listed hosts, 100 Mbit/s, 5,000 unused addresses a second: pings answered", unit: "%", targets: allAnswered}},
		contenders: []string{ipoibd, vxlan},
		run: func(t *trial) {
			c := lab.NewCluster(t, 30)
			a := c.Hosts[0]
			a.Shape("eth0", "100mbit", 1<<20)
			device, _ := t.joinCluster(c.Hosts, c.Listed(0))
			pings, _ := t.pingBeside(a, c.Hosts[1], func() *lab.Load { return a.Sweep(device, 5000) })
			t.record(name, percentAnswered(pings))
		},
	}
}

func scrapers() scenario {
	const name, title = "cluster-scrapers", "4,096 listed peers and 20 scrapers: "
	return scenario{
		name: name,
		rows: []row{
			{name: name, title: title + "ping, 99th percentile", unit: "ms", targets: []target{{atMost: 10}}},
			{name: name + "-answered", title: title + "pings answered", unit: "%", targets: allAnswered},
			{name: name + "-pages", title: title + "scrapes", unit: "pages/s"},
			{name: name + "-memory", title: title + "peak memory", unit: "MiB"},
		},
		contenders: []string{ipoibd},
		run: func(t *trial) {
			c := lab.NewCluster(t, 2)
			t.joinCluster(c.Hosts[1:], c.Listed(0))
			_, daemons := t.joinCluster(c.Hosts[:1], c.Listed(4094))
			pings, pages := t.pingBeside(c.Hosts[0], c.Hosts[1], func() *lab.Load { return daemons[0].Scrape(20) })
			t.record(name, 1000*pings.Percentile(99).Seconds())
			t.record(name+"-answered", percentAnswered(pings))
			t.record(name+"-pages", pages)
			t.recordLargest(name+"-memory", daemons)
		},
	}
}
