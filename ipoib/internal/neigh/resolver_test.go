package neigh

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/frame"
	"ipoibd/roce"
)

const ourInstance = 100

var (
	ours   = netip.MustParseAddr("10.0.0.1")
	theirs = netip.MustParseAddr("10.0.0.2")
)

// fixture is a resolver in virtual time that has finished announcing its address.
type fixture struct {
	*Resolver
	t   *testing.T
	now roce.Time
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{Resolver: New(ourInstance, new(overload.Detector)), t: t, now: 1}
	f.SetAddresses(f.now, []netip.Prefix{netip.PrefixFrom(ours, 8)}, nil)
	f.run(time.Minute)
	return f
}

// run lets d pass, and returns the events since the last run.
func (f *fixture) run(d time.Duration) (events []Event) {
	end := f.now.Add(d)
	for f.Deadline() <= end {
		f.now = max(f.now, f.Deadline())
		f.Advance(f.now)
	}
	f.now = end
	for e, ok := f.NextEvent(); ok; e, ok = f.NextEvent() {
		e.Answered = 0
		e.Moved = false
		events = append(events, e)
	}
	return events
}

func (f *fixture) want(why string, d time.Duration, want ...Event) {
	f.t.Helper()
	if got := f.run(d); !slices.Equal(got, want) {
		f.t.Fatalf("%s: got %+v, want %+v", why, got, want)
	}
}

func sender(host HostID) *Sender {
	return &Sender{Host: host, Addr: frame.LinkAddr{QPN: roce.QPN(host)}, Self: frame.LinkAddr{QPN: 0x48}}
}

func (f *fixture) announced(host HostID, ip netip.Addr) {
	f.ReceiveARP(f.now, sender(host), &frame.ARP{Op: frame.ARPRequest, SenderIP: ip, TargetIP: ip})
}

func numbered(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(n >> 8), byte(n)}) }

func TestAnAddressThatWasOverheardNeedsNoRequest(t *testing.T) {
	f := newFixture(t)
	f.announced(2, theirs)
	f.want("before it is wanted", time.Second)
	f.Resolve(f.now, theirs, 0)
	f.want("once it is", time.Second, Event{Kind: Found, IP: theirs, Host: 2})
}

func TestAStaleAddressIsAskedOfItsHostBeforeEveryone(t *testing.T) {
	f := newFixture(t)
	f.announced(2, theirs)
	f.run(Fresh)
	f.Resolve(f.now, theirs, 0)
	f.want("with no answer", 3*time.Second, slices.Concat(
		slices.Repeat([]Event{{Kind: SendRequest, IP: theirs, Host: 2}}, unicastRequests),
		slices.Repeat([]Event{{Kind: SendRequest, IP: theirs}}, len(requestWaits)-unicastRequests),
		[]Event{{Kind: Unreachable, IP: theirs, Host: 2}})...)
}

func TestAHostThatGoesTakesItsAddressesWithIt(t *testing.T) {
	f := newFixture(t)
	f.announced(2, theirs)
	f.Resolve(f.now, theirs, 0)
	f.run(0)
	f.Reassign(2, 3)
	f.want("after a merge", 0, Event{Kind: Found, IP: theirs, Host: 3})
	f.Reassign(3, 0)
	f.want("after the host has gone", 0, Event{Kind: Forgotten, IP: theirs, Host: 3})
}

func TestARivalGetsAnAddressOnlyAfterTheHolderHasFailedToAnswer(t *testing.T) {
	f := newFixture(t)
	f.announced(2, theirs)
	f.Resolve(f.now, theirs, 0)
	f.run(0)
	askHolder := Event{Kind: SendRequest, IP: theirs, Host: 2}

	f.announced(3, theirs)
	f.want("after the rival's claim", 0, askHolder)
	f.announced(2, theirs)
	f.want("after the holder's answer", 0, Event{Kind: Found, IP: theirs, Host: 2})

	f.want("while the claim lasts", contestedRecheck, askHolder)
	f.run(verifyTimeout - verifyInterval)
	f.announced(3, theirs)
	f.want("before the holder's time is up", 0)
	f.want("once it is", verifyInterval, askHolder, Event{Kind: SendRequest, IP: theirs, Host: 3})
	f.announced(3, theirs)
	f.want("after the rival's answer", time.Second, Event{Kind: Found, IP: theirs, Host: 3})
}

func TestTheHolderIsNoLongerAskedOnceTheRivalIsSilent(t *testing.T) {
	f := newFixture(t)
	f.announced(2, theirs)
	f.Resolve(f.now, theirs, 0)
	f.announced(3, theirs)
	for range claimLifetime/contestedRecheck + 1 {
		f.announced(2, theirs)
		f.run(contestedRecheck)
	}
	f.want("later", 10*time.Second)
}

func TestAnotherInterfaceOfThisDaemonBlocksNoAddress(t *testing.T) {
	f := newFixture(t)
	f.SetAddresses(f.now, nil, []netip.Prefix{netip.PrefixFrom(theirs, 8)})
	sibling := sender(2)
	sibling.Instance = ourInstance
	f.ReceiveARP(f.now, sibling, &frame.ARP{Op: frame.ARPReply, SenderIP: theirs, TargetIP: netip.IPv4Unspecified()})
	f.run(time.Second)
	if conflicts := f.Conflicts(); len(conflicts) != 0 || f.Probing() {
		t.Errorf("the address was not taken: %+v", conflicts)
	}
}

func TestAScanIsBoundedAndLeavesRoomForARealRequest(t *testing.T) {
	const hosts, scanned = 100, 3 * maxResolving
	f := newFixture(t)
	f.SetBroadcastCopies(hosts)
	for n := range scanned {
		f.Resolve(f.now, numbered(n), 0)
	}
	requests := slices.DeleteFunc(f.run(0), func(e Event) bool { return e.Kind != SendRequest })
	if len(requests)*hosts > requestBurst || len(f.table.byIP) > maxResolving {
		t.Errorf("%d requests to %d hosts, and %d entries", len(requests), hosts, len(f.table.byIP))
	}
	f.Resolve(f.now, theirs, 0)
	f.Resolve(f.now, theirs, 0)
	if !slices.Contains(f.run(0), Event{Kind: SendRequest, IP: theirs}) {
		t.Error("an address that was wanted twice was not asked for")
	}
	f.run(time.Minute)
	if len(f.table.byIP) != 0 {
		t.Errorf("%d entries are left", len(f.table.byIP))
	}
}

func TestAScanThatRetriesLeavesRoomForAnAddressWantedMoreOften(t *testing.T) {
	for tries := 2; tries < maxPriority; tries++ {
		f := newFixture(t)
		f.SetBroadcastCopies(100)
		for n := range 1000 {
			for range tries {
				f.Resolve(f.now, numbered(n), 0)
			}
		}
		for range tries + 1 {
			f.Resolve(f.now, theirs, 0)
		}
		if !slices.Contains(f.run(0), Event{Kind: SendRequest, IP: theirs}) {
			t.Errorf("a scan that tries each address %d times has used up the requests", tries)
		}
	}
}

func TestHostsWithManyAddressesShutNobodyOut(t *testing.T) {
	f := newFixture(t)
	for n := range 2 * maxKnown {
		f.ReceiveARP(f.now, sender(HostID(10+n%6)), &frame.ARP{Op: frame.ARPRequest, SenderIP: numbered(n), TargetIP: ours})
	}
	f.run(0)
	if len(f.table.byIP) != maxKnown || f.Refused() != maxKnown {
		t.Errorf("%d entries and %d refusals, want %d of each", len(f.table.byIP), f.Refused(), maxKnown)
	}
	f.announced(2, theirs)
	f.Resolve(f.now, theirs, 0)
	f.want("a newcomer", 0, Event{Kind: Found, IP: theirs, Host: 2})
}

func TestADuplicateIsReportedOnceAndForgottenWhenItStops(t *testing.T) {
	f := newFixture(t)
	f.announced(2, ours)
	f.announced(2, ours)
	f.want("two claims", 0, Event{Kind: Duplicate, IP: ours, Host: 2})
	f.run(2 * claimLifetime)
	if conflicts := f.Conflicts(); len(conflicts) != 0 {
		t.Errorf("still claimed: %+v", conflicts)
	}
}

func TestOnlyRequestsAboutOurAddressesAreAnswered(t *testing.T) {
	f := newFixture(t)
	if reply := f.ReceiveARP(f.now, sender(2), &frame.ARP{Op: frame.ARPRequest, SenderIP: theirs, TargetIP: numbered(1)}); reply != nil {
		t.Errorf("answered for another: %x", reply)
	}
	reply := f.ReceiveARP(f.now, sender(2), &frame.ARP{Op: frame.ARPRequest, SenderIP: theirs, TargetIP: ours})
	a, err := frame.ParseARP(reply[frame.HeaderLen:])
	if err != nil || a.Op != frame.ARPReply || a.SenderIP != ours || a.SenderLink != sender(2).Self || a.TargetIP != theirs {
		t.Errorf("got %+v, %v", a, err)
	}
}
