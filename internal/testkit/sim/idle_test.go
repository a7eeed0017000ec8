package sim

import (
	"net/netip"
	"testing"
	"time"

	"ipoibd/ipoib"
)

// A clusterKind sets how the hosts of a cluster know and trust each other.
type clusterKind func(*cluster)

func withPeers(*cluster) {}

func withDiscovery(c *cluster) {
	for _, h := range c.hosts {
		h.peers = nil
		h.group = netip.MustParseAddr("ff02::db8:0:1")
	}
}

func withHostsFile(c *cluster) { c.setIdentity(identity{hostsFile: true}) }

// newIdleCluster returns a cluster that has finished starting. Its machines take no
// time for their work, so each of their turns is a wake-up.
func newIdleCluster(hosts int, kind clusterKind) *cluster {
	c := newCluster(1, hosts, limits{})
	kind(c)
	for _, h := range c.hosts {
		h.limits = nil
		c.after(c.upTo(time.Second), h.start)
	}
	c.run(12 * time.Second)
	return c
}

func peersOf(h *host) []ipoib.PeerStatus {
	if h.machine != nil {
		return h.machine.status().Interfaces[0].Peers
	}
	return h.stack.(*daemon).status().Interfaces[0].Peers
}

func peerOf(h, peer *host) ipoib.PeerStatus {
	for _, p := range peersOf(h) {
		if p.Address == peer.underlay {
			return p
		}
	}
	return ipoib.PeerStatus{}
}

// idleCost is what one idle host does in a second.
type idleCost struct{ packets, wakeUps float64 }

// measureIdleCost also checks that the first host finds all others reachable throughout.
func measureIdleCost(t *testing.T, hosts int, kind clusterKind, seconds int) idleCost {
	t.Helper()
	c := newIdleCluster(hosts, kind)
	// The hosts share one clock. Without jitter, all their probes would arrive in one wake-up.
	c.fabric.jitter = ms
	c.stats.Packets = 0
	for _, h := range c.hosts {
		h.turns = 0
	}
	for range seconds {
		c.run(time.Second)
		reachable := 0
		for _, p := range peersOf(c.hosts[0]) {
			if p.Reachable {
				reachable++
			}
		}
		if c.err != nil || reachable != hosts-1 {
			t.Fatalf("%d peers of %d are reachable (%v)", reachable, hosts-1, c.err)
		}
	}
	turns := 0
	for _, h := range c.hosts {
		turns += h.turns
	}
	hostSeconds := float64(hosts * seconds)
	cost := idleCost{packets: float64(c.stats.Packets) / hostSeconds, wakeUps: float64(turns) / hostSeconds}
	t.Logf("each of %d hosts sends %.1f packets a second, and wakes up %.1f times", hosts, cost.packets, cost.wakeUps)
	return cost
}

// wantBoundedIdleCost compares clusters of 100 and 150 hosts. At a fixed interval, a host
// of the second would send half as many packets again.
func wantBoundedIdleCost(t *testing.T, kind clusterKind, seconds int) {
	t.Helper()
	few := measureIdleCost(t, 100, kind, seconds)
	many := measureIdleCost(t, 150, kind, seconds)
	if many.packets > 1.25*few.packets || many.wakeUps > 1.25*few.wakeUps {
		t.Error("the cost of an idle host grows with its cluster")
	}
}

// The soak tests cover a cluster with a key, whose handshakes take long to simulate.
func TestTheCostOfAnIdleHostIsBounded(t *testing.T) {
	for name, kind := range map[string]clusterKind{"peers": withPeers, "discovery": withDiscovery, "hosts file": withHostsFile} {
		t.Run(name, func(t *testing.T) { wantBoundedIdleCost(t, kind, 24) })
	}
}

func TestAmongAHundredHostsAnIdlePeerIsDownWithinFifteenSeconds(t *testing.T) {
	c := newIdleCluster(100, withHostsFile)
	dead := c.hosts[0]
	dead.powerOff()
	c.run(15 * time.Second)
	for _, h := range c.hosts[1:] {
		if p := peerOf(h, dead); p.Up || p.Reachable {
			t.Fatalf("%v reports %+v", h, p)
		}
	}
}

// The hub probes each of its thousand idle peers only about once a minute.
func TestAmongAThousandHostsAPeerInUseIsDownWithinFifteenSeconds(t *testing.T) {
	s := newStar(t, 1000)
	hub, sender, receiver, idle := s.hosts[0], s.hosts[1], s.hosts[2], s.hosts[3]
	s.run(30 * time.Second)
	if interval := peerOf(hub, sender).KeepaliveSeconds; interval < 60 {
		t.Fatalf("an idle peer is probed after %v s", interval)
	}
	// Its peers expect an answer every 5 s, as every older release does.
	for _, h := range s.hosts[1:] {
		if p := peerOf(h, hub); !p.Reachable || p.KeepaliveSeconds != 5 {
			t.Fatalf("%v reports %+v", h, p)
		}
	}

	s.tracker.send(sender, hub, 0, smallPacket)
	s.run(time.Millisecond)
	for _, h := range []*host{sender, receiver, idle} {
		h.powerOff()
	}
	s.tracker.send(hub, receiver, 0, smallPacket)
	s.run(15 * time.Second)
	for _, h := range []*host{sender, receiver} {
		if p := peerOf(hub, h); p.Up || p.Reachable {
			t.Errorf("%v was in use, but the hub reports %+v", h, p)
		}
	}
	if !peerOf(hub, idle).Up {
		t.Error("an idle peer is down before it has been probed")
	}
	s.run(75 * time.Second)
	if s.err != nil || peerOf(hub, idle).Up {
		t.Errorf("an idle peer is still up after 90 s (%v)", s.err)
	}
}
