package host

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"ipoibd/cm"
	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/frame"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/membership"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

const testQPN = 0x48

func newEntry(index int, device, prefix string) *gid.Entry {
	e := &gid.Entry{Index: roce.GIDIndex(index), Device: device, Address: netip.MustParsePrefix(prefix), MTU: 1500}
	for use := range e.Ports {
		e.Ports[use] = []uint16{0xc000}
	}
	return e
}

// fixture is a table at 192.0.2.1 that allows its whole subnet. Its peers are named by the
// last byte of their underlay addresses. Each has a real CM engine, which answers at once.
type fixture struct {
	*Table
	t      *testing.T
	now    roce.Time
	local  *gid.Entry
	peers  map[roce.GID]*cm.Engine
	events []Event
}

func engineConfig(instance uint32) cm.Config {
	return cm.Config{Overload: new(overload.Detector), QPN: testQPN, PKey: roce.DefaultPKey, ReceiveMTU: 2048, Slots: 1, Workers: 1, Instance: instance, Seed: uint64(instance)}
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{Table: NewTable(engineConfig(1)), t: t, now: 1, peers: map[roce.GID]*cm.Engine{}}
	f.local = newEntry(0, "eth0", "192.0.2.1/24")
	f.setRules(gid.Rules{Discover: true})
	f.SetInterface(f.now, true, 2044)
	return f
}

func (f *fixture) setRules(rules gid.Rules) {
	f.SetView(f.now, gid.NewView(map[roce.GIDIndex]*gid.Entry{0: f.local}, []*gid.Entry{f.local}, rules))
	f.exchange()
}

func underlay(peer byte) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, peer}) }

func (f *fixture) key(peer byte) roce.GIDPair {
	return roce.GIDPair{Local: f.local.GID(), Remote: roce.GIDOf(underlay(peer))}
}

// exchange collects the table's events, and carries CM messages in both directions.
func (f *fixture) exchange() {
	for e, ok := f.NextEvent(); ok; e, ok = f.NextEvent() {
		f.events = append(f.events, e)
		peer := f.peers[e.Key.Remote]
		if e.Kind != SendMAD || peer == nil {
			continue
		}
		_ = peer.Receive(f.now, roce.GIDPair{Local: e.Key.Remote, Remote: e.Key.Local}, roce.MaxPathMTU, e.MAD)
		for _, mad, more := peer.NextMAD(); more; _, mad, more = peer.NextMAD() {
			accepted := f.ReceiveDatagram(f.now, e.Key, 0)
			if accepted {
				_ = f.ReceiveMAD(f.now, e.Key, slices.Clone(mad))
			}
		}
	}
}

// hello delivers a hello from a peer, and returns the host that the table takes it for.
func (f *fixture) hello(peer byte, instance uint32, overlay string) ID {
	f.t.Helper()
	key := f.key(peer)
	f.ReceiveDatagram(f.now, key, testQPN)
	contact, ok := f.ReceiveNeighborFrame(f.now, key, &NeighborFrame{
		LinkAddr: frame.LinkAddr{RC: true, QPN: testQPN, GID: key.Remote},
		IP:       netip.MustParseAddr(overlay),
		Hello:    frame.Hello{Instance: instance, PathMTU: 1024, MTU: 2044},
	})
	if !ok {
		f.t.Fatalf("the hello of peer %d was refused", peer)
	}
	f.exchange()
	return contact.Host
}

// connect introduces a peer, and returns its host and an established connection to it.
func (f *fixture) connect(peer byte, instance uint32, overlay string) (ID, *Conn) {
	f.t.Helper()
	id := f.hello(peer, instance, overlay)
	f.peers[f.key(peer).Remote] = cm.New(engineConfig(instance))
	f.Dial(f.now, id)
	f.exchange()
	return id, f.last(Connected).Conn
}

func (f *fixture) run(d time.Duration) {
	end := f.now.Add(d)
	for f.Deadline(true) <= end {
		f.now = max(f.now, f.Deadline(true))
		f.Advance(f.now, true)
		f.exchange()
	}
	f.now = end
}

// last returns the latest event of a kind.
func (f *fixture) last(kind EventKind) Event {
	f.t.Helper()
	for _, e := range slices.Backward(f.events) {
		if e.Kind == kind {
			return e
		}
	}
	f.t.Fatalf("there has been no event of kind %d", kind)
	return Event{}
}

// wantClosed checks that c was closed for a cause, and only after it had left its host's route.
func (f *fixture) wantClosed(c *Conn, cause error) {
	f.t.Helper()
	routed := map[ID]bool{}
	for _, e := range f.events {
		switch {
		case e.Kind == SetRoute:
			routed[e.Host] = slices.Contains(e.Route.Conns, c.Forward)
		case e.Kind == Disconnected && e.Conn == c && !errors.Is(e.Cause, cause):
			f.t.Errorf("the connection closed for %q, want %q", e.Cause, cause)
		case e.Kind == CloseConn && e.Conn == c:
			for id, inRoute := range routed {
				if inRoute {
					f.t.Errorf("the connection was closed while host %d still had it in its route", id)
				}
			}
			return
		}
	}
	f.t.Error("the connection was not closed")
}

func TestTwoAddressesOfOneDaemonAreMergedWithTheirConnections(t *testing.T) {
	f := newFixture(t)
	first := f.hello(2, 7, "10.0.0.2")

	// The second address is first heard through ARP, and so is taken for another host.
	key := f.key(3)
	f.ReceiveDatagram(f.now, key, testQPN)
	second, _ := f.ReceiveNeighborFrame(f.now, key, &NeighborFrame{LinkAddr: frame.LinkAddr{RC: true, QPN: testQPN, GID: key.Remote}})
	f.peers[key.Remote] = cm.New(engineConfig(7))
	f.Dial(f.now, second.Host)
	f.exchange()
	c := f.last(Connected).Conn

	if got := f.hello(3, 7, "10.0.0.2"); got != first || second.Host == first {
		t.Fatalf("the second address went from host %d to %d, want %d", second.Host, got, first)
	}
	if e := f.last(Removed); e.Host != second.Host || e.MergedInto != first {
		t.Errorf("host %d was merged into %d, want %d into %d", e.Host, e.MergedInto, second.Host, first)
	}
	if route := f.hosts.byID[first].route; !slices.Contains(route.Conns, c.Forward) {
		t.Errorf("the merged host does not use the connection: %+v", route)
	}
}

func TestHostsThatShareOnlyAnInstanceNumberAreNotMerged(t *testing.T) {
	f := newFixture(t)
	first := f.hello(2, 7, "10.0.0.2")
	second := f.hello(3, 7, "10.0.0.3")
	if first == second {
		t.Error("hosts with different overlay addresses were merged")
	}
}

func TestAHostHasABoundedNumberOfPaths(t *testing.T) {
	f := newFixture(t)
	first := f.hello(2, 7, "10.0.0.2")
	for peer := range byte(2 * maxPathsPerHost) {
		f.hello(3+peer, 7, "10.0.0.2")
	}
	if n := len(f.hosts.byID[first].paths.all); n != maxPathsPerHost {
		t.Errorf("the host has %d paths, want %d", n, maxPathsPerHost)
	}
}

func TestARestartedHostIsSplitAndThenMergedAgain(t *testing.T) {
	f := newFixture(t)
	old, c := f.connect(2, 7, "10.0.0.2")
	f.hello(3, 7, "10.0.0.2")

	restarted := f.hello(2, 8, "10.0.0.2")
	if restarted == old {
		t.Fatal("an address with a new instance stayed with the old host")
	}
	f.wantClosed(c, errRestarted)
	if contact, _ := f.Contact(old); contact.Addr.GID != f.key(3).Remote {
		t.Errorf("the old host is reached at %v, want its other address", contact.Addr.GID)
	}

	if got := f.hello(3, 8, "10.0.0.2"); got != restarted {
		t.Errorf("the other address belongs to host %d, want %d", got, restarted)
	}
	if len(f.hosts.byID) != 1 || len(f.hosts.byInstance) != 1 {
		t.Errorf("%d hosts and %d instances are left, want 1 of each", len(f.hosts.byID), len(f.hosts.byInstance))
	}
}

func TestAPeerThatIsNoLongerAllowedIsDisconnectedAndRemoved(t *testing.T) {
	f := newFixture(t)
	id, c := f.connect(2, 7, "10.0.0.2")
	f.setRules(gid.Rules{Members: membership.OfPeers([]netip.Addr{underlay(3)})})

	f.wantClosed(c, errNotAllowed)
	if e := f.last(Removed); e.Host != id || e.MergedInto != 0 {
		t.Errorf("got %+v, want the removal of host %d", e, id)
	}
	if e := f.last(SendMAD); e.To.Header.Dst != c.Key.Remote {
		t.Errorf("the DREQ went to %v", e.To.Header.Dst)
	}
	if f.Conn(c.LocalQPN) != nil || f.Paths() != 1 {
		t.Errorf("the connection or its path is left: %d paths", f.Paths())
	}
}

func TestASilentPeerIsDisconnectedAndLaterForgottenUnlessListed(t *testing.T) {
	f := newFixture(t)
	f.setRules(gid.Rules{Discover: true, Members: membership.OfPeers([]netip.Addr{underlay(3)})})
	unlisted, c := f.connect(4, 9, "10.0.0.4")
	listed := f.hello(3, 8, "10.0.0.3")
	clear(f.peers)

	f.run(path.SilenceLimit + time.Second)
	f.wantClosed(c, errSilent)
	if _, ok := f.Contact(unlisted); !ok {
		t.Error("the peer was forgotten as soon as it went down")
	}
	f.run(forgetAfter)
	if _, ok := f.Contact(unlisted); ok {
		t.Error("the unlisted peer is still known")
	}
	if _, ok := f.Contact(listed); !ok {
		t.Error("the listed peer was forgotten")
	}
}

func TestAnIdleConnectionIsClosedThoughItsPeerIsHeard(t *testing.T) {
	f := newFixture(t)
	_, c := f.connect(2, 7, "10.0.0.2")
	hearFor := func(d time.Duration) {
		for range d / time.Second {
			f.run(time.Second)
			f.ReceiveDatagram(f.now, c.Key, testQPN)
		}
	}
	hearFor(idleLimit - time.Minute)
	c.Activity.Used.Set(f.now)
	hearFor(idleLimit - time.Minute)
	if f.Conn(c.LocalQPN) != c {
		t.Fatal("a connection that was used recently has been closed")
	}
	hearFor(2 * time.Minute)
	f.wantClosed(c, errIdle)
}

func TestALinkAddressOfAnotherGIDIsRefused(t *testing.T) {
	f := newFixture(t)
	f.ReceiveDatagram(f.now, f.key(2), testQPN)
	spoofed := &NeighborFrame{LinkAddr: frame.LinkAddr{QPN: testQPN, GID: f.key(3).Remote}}
	if _, ok := f.ReceiveNeighborFrame(f.now, f.key(2), spoofed); ok {
		t.Error("the frame was accepted")
	}
}
