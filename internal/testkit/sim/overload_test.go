package sim

import (
	"testing"
	"time"
)

// A ping's request and reply are told apart by their sizes.
const (
	requestSize = 100
	replySize   = 104
)

// A pingCluster is a cluster whose hosts start as the real daemon does, and answer pings.
type pingCluster struct {
	*cluster
	answered map[[2]*host]bool // by the host that pinged and the one that replied
}

func newPingCluster(hosts int, perPacket time.Duration) *pingCluster {
	c := &pingCluster{
		cluster:  newCluster(1, hosts, limits{perPacket: perPacket, bitsPerSecond: 10e9}),
		answered: map[[2]*host]bool{},
	}
	c.sent = map[packetKind]int{}
	c.deliver = c.receivePing
	for _, h := range c.hosts {
		h.detectsConflicts = true
	}
	return c
}

func (c *pingCluster) receivePing(to *host, packet []byte) {
	from := c.hosts[be.Uint16(packet[sourceAt+2:])-1]
	switch len(packet) {
	case requestSize:
		c.sendUntracked(to, from.overlay.As4(), replySize)
	case replySize:
		c.answered[[2]*host{to, from}] = true
	}
}

// startAll starts the hosts within two seconds, and runs for two more.
func (c *pingCluster) startAll() {
	for _, h := range c.hosts {
		c.after(c.upTo(2*time.Second), h.start)
	}
	c.run(4 * time.Second)
}

// keepPinging has each host ping the targets every ten seconds, beginning at a random time.
func (c *pingCluster) keepPinging(targets []*host) {
	const interval = 10 * time.Second
	for _, from := range c.hosts {
		ping := func() {
			for _, to := range targets {
				if to != from {
					c.sendUntracked(from, to.overlay.As4(), requestSize)
				}
			}
		}
		c.after(c.upTo(interval), func() {
			ping()
			c.every(interval, ping)
		})
	}
}

// awaitAnswers runs until so many pairs have had an answer.
func (c *pingCluster) awaitAnswers(t *testing.T, pairs int) {
	t.Helper()
	const limit = 30 * time.Second
	start := c.now
	for c.err == nil && len(c.answered) < pairs && c.now.Sub(start) < limit {
		c.run(time.Second)
	}
	t.Logf("after %v these packets have been sent: %v", c.now.Sub(start), c.sent)
	if c.err != nil || len(c.answered) < pairs {
		t.Errorf("%d pairs of %d have had an answer (%v)", len(c.answered), pairs, c.err)
	}
}

// newOverloadedCluster starts 50 hosts, which takes them more CPU time than they have, so
// that answers come seconds late. They then begin to ping each other.
func newOverloadedCluster(kind clusterKind, perPacket time.Duration) *pingCluster {
	c := newPingCluster(50, perPacket)
	kind(c.cluster)
	c.startAll()
	c.keepPinging(c.hosts)
	return c
}

func TestAClusterThatIsOverloadedByItsStartRecovers(t *testing.T) {
	t.Run("peers", func(t *testing.T) {
		c := newOverloadedCluster(withPeers, 2500*time.Microsecond)
		c.awaitAnswers(t, len(c.hosts)*(len(c.hosts)-1))
	})
	// With multicast a start costs less, so these hosts are slower.
	t.Run("discovery", func(t *testing.T) {
		c := newOverloadedCluster(withDiscovery, 4*ms)
		c.awaitAnswers(t, len(c.hosts)*(len(c.hosts)-1))
	})
}

// The other hosts find the link quick, so each must measure the slow host itself.
func TestQuickHostsDoNotKeepASlowOneOverloaded(t *testing.T) {
	c := newPingCluster(50, modest.perPacket)
	c.hosts[0].limits = &limits{perPacket: 4 * ms, bitsPerSecond: modest.bitsPerSecond}
	c.startAll()
	c.keepPinging(c.hosts[:1])
	c.awaitAnswers(t, len(c.hosts)-1)
}

// newDelayedCluster returns a cluster whose answers have taken 1.3 s for some time.
func newDelayedCluster() *pingCluster {
	c := newPingCluster(20, modest.perPacket)
	c.startAll()
	c.fabric.latency = 650 * ms
	c.run(20 * time.Second)
	clear(c.sent)
	return c
}

// lookUpUnused has the first host send to unused addresses, and returns how many requests
// were broadcast within the given time.
func (c *pingCluster) lookUpUnused(addresses byte, within time.Duration) (broadcasts int) {
	for n := range addresses {
		c.sendUntracked(c.hosts[0], [4]byte{198, 18, 200, n}, smallPacket)
	}
	c.run(within)
	return c.sent[broadcastRequest] / (len(c.hosts) - 1)
}

func TestASlowLinkGetsFewBroadcastRequests(t *testing.T) {
	c := newDelayedCluster()
	broadcasts := c.lookUpUnused(20, 3*time.Second)
	if c.err != nil || broadcasts == 0 || broadcasts > 2 {
		t.Errorf("%d requests were broadcast in 3 s, want 1 or 2 (%v)", broadcasts, c.err)
	}
}

func TestOnASlowLinkAPeerIsStillDownWithinFifteenSeconds(t *testing.T) {
	c := newDelayedCluster()
	dead := c.hosts[0]
	dead.powerOff()
	c.run(c.fabric.latency)        // Its last packets arrive.
	c.run(15*time.Second + 250*ms) // The timer is rounded up.
	for _, h := range c.hosts[1:] {
		for _, p := range peersOf(h) {
			alive := p.Address != dead.underlay
			if p.Up != alive || p.Reachable != alive {
				t.Fatalf("%v reports %+v", h, p)
			}
		}
	}
}

func TestALinkLocalAddressIsLearntWithoutAnnouncements(t *testing.T) {
	c := newPingCluster(10, modest.perPacket)
	c.startAll()
	if n := c.sent[otherDatagram]; c.err != nil || n > 0 {
		t.Errorf("%d neighbour discovery messages were sent (%v)", n, c.err)
	}
	for _, h := range c.hosts[1:] {
		want, _ := h.machine.device.LinkLocal(0)
		if got := peerOf(c.hosts[0], h).LinkLocalAddress; got != want.Addr() {
			t.Errorf("%v is known as %v, want %v", h, got, want.Addr())
		}
	}
}

// newDistantCluster returns a cluster whose round trips have always taken so long.
func newDistantCluster(hosts int, rtt time.Duration) *pingCluster {
	c := newPingCluster(hosts, modest.perPacket)
	c.fabric.latency = rtt / 2
	c.startAll()
	c.run(20 * time.Second)
	clear(c.sent)
	return c
}

func TestDistantHostsResolveManyAddressesAtOnce(t *testing.T) {
	const addresses = 20
	c := newDistantCluster(10, 300*ms)
	broadcasts := c.lookUpUnused(addresses, 50*ms)
	if c.err != nil || broadcasts != addresses {
		t.Errorf("%d requests were broadcast, want %d (%v)", broadcasts, addresses, c.err)
	}
}

func TestADistantPeerStaysReachableDespiteLoss(t *testing.T) {
	c := newDistantCluster(2, time.Second)
	c.fabric.loss = 0.2
	for second := range 3600 {
		c.run(time.Second)
		if p := peerOf(c.hosts[0], c.hosts[1]); c.err != nil || !p.Reachable {
			t.Fatalf("after %d s the peer is %+v (%v)", second, p, c.err)
		}
	}
}
