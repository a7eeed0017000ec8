package path

import (
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/frame"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/roce"
)

// fixture is a live path in virtual time. Its peer answers at once each probe that passes.
type fixture struct {
	*Path
	now    roce.Time
	passes func(Probe) bool
	// otherStack makes the peer's replies state no size.
	otherStack bool
}

// newFixture gives each use the source port 10*use, and the next three as alternates.
func newFixture() *fixture {
	e := &gid.Entry{Address: netip.MustParsePrefix("192.0.2.1/24"), MTU: 9000}
	for use := range uint16(gid.Uses) {
		e.Ports[use] = []uint16{10 * use}
		e.Spares[use] = []uint16{10*use + 1, 10*use + 2, 10*use + 3}
	}
	f := &fixture{now: 1, passes: func(Probe) bool { return true }}
	f.Path = New(f.now, e, roce.GIDOf(netip.MustParseAddr("192.0.2.2")), new(Census), new(overload.Detector))
	f.Hear(f.now)
	f.run(time.Second)
	return f
}

func (f *fixture) run(d time.Duration) {
	for end := f.now.Add(d); f.now < end; f.now = f.now.Add(5 * time.Millisecond) {
		if f.now >= f.Deadline() {
			f.Advance(f.now)
		}
		for e, ok := f.NextEvent(); ok; e, ok = f.NextEvent() {
			if e.Kind == SendProbe && f.passes(e.Probe) {
				f.reply(e.Probe)
			}
		}
	}
}

func (f *fixture) reply(probe Probe) {
	f.Hear(f.now)
	if f.otherStack {
		f.ReceiveReply(f.now, UnknownSize)
	} else {
		f.ReceiveReply(f.now, int(probe.Size))
	}
}

func TestASilentPathFadesAndThenGoesDown(t *testing.T) {
	f := newFixture()
	f.passes = func(Probe) bool { return false }
	for _, want := range []State{Live, Fading, Down} {
		f.run(5500 * time.Millisecond)
		if f.State() != want {
			t.Fatalf("at %v it is %v, want %v", time.Duration(f.now), f.State(), want)
		}
	}
}

func TestMTUFallsOnlyWhenSmallPacketsPassAndRisesAgain(t *testing.T) {
	for _, otherStack := range []bool{false, true} {
		for largest, want := range map[roce.PathMTU]roce.PathMTU{-1: 4096, 1024: 1024, 4096: 4096} {
			f := newFixture()
			f.otherStack = otherStack
			f.passes = func(p Probe) bool { return p.Size <= largest }
			f.CheckMTU(f.now, f.MTU())
			f.run(2 * time.Second)
			if f.MTU() != want {
				t.Errorf("when %d bytes pass, the MTU is %d, want %d", largest, f.MTU(), want)
			}
			f.passes = func(Probe) bool { return true }
			f.run(raiseInterval + 2*raiseAgainAfter)
			if f.MTU() != 4096 {
				t.Errorf("once all sizes pass, the MTU is still %d", f.MTU())
			}
		}
	}
}

func TestOnlyAPromptResendRotatesTheControlPort(t *testing.T) {
	f := newFixture()
	for i, step := range []struct {
		after   time.Duration
		message string
		port    uint16
	}{
		{0, "REQ", 10},
		{time.Millisecond, "ARP", 10},
		{268 * time.Millisecond, "REQ", 11},
		{time.Millisecond, "RTU", 11},
		{time.Second, "RTU", 11},
	} {
		f.now = f.now.Add(step.after)
		if got := f.ControlHeader(f.now, []byte(step.message)).SrcPort; got != step.port {
			t.Errorf("message %d leaves by port %d, want %d", i, got, step.port)
		}
	}
}

func TestTheDatagramPortRotatesUntilItsOwnProbeIsAnswered(t *testing.T) {
	const workingPort = 22
	f := newFixture()
	f.passes = func(Probe) bool { return f.Header(gid.Datagram, 0).SrcPort == workingPort }
	f.CheckDatagramPort(f.now)
	f.reply(Probe{Kind: Keepalive})
	f.run(time.Second)
	if got := f.Header(gid.Datagram, 0).SrcPort; got != workingPort {
		t.Errorf("datagrams leave by port %d, want %d", got, workingPort)
	}
}

func TestTrainsAreDisabledOnlyWhenSinglePacketsPass(t *testing.T) {
	for _, otherStack := range []bool{false, true} {
		for _, singlesPass := range []bool{false, true} {
			f := newFixture()
			f.otherStack = otherStack
			f.passes = func(p Probe) bool { return singlesPass && p.Kind != TrainProbe }
			f.CheckTrains(f.now)
			f.run(2 * time.Second)
			if f.DropsTrains() != singlesPass || f.Header(gid.Connection, 0).Single != singlesPass {
				t.Errorf("single packets pass: %v, but trains are disabled: %v", singlesPass, f.DropsTrains())
			}
		}
	}
}

func TestAReplyToALongHelloDoesNotShowThatTrainsWork(t *testing.T) {
	f := newFixture()
	f.passes = func(p Probe) bool { return p.Kind != TrainProbe }
	f.CheckTrains(f.now)
	f.run(50 * time.Millisecond)
	f.ReceiveReply(f.now, 200)
	f.run(2 * time.Second)
	if !f.DropsTrains() {
		t.Error("trains are still in use")
	}
}

func TestNoUnpaddedHelloHasTheSizeOfAProbe(t *testing.T) {
	hello := frame.ARP{Op: frame.InARPRequest, Hello: frame.Hello{PathMTU: roce.MinPathMTU}}
	for ipv6 := range 10 {
		b := hello.Frame()
		for range ipv6 {
			b, _ = frame.AppendList(b, netip.IPv6Loopback())
		}
		for fits := true; fits; b, fits = frame.AppendList(b, netip.IPv4Unspecified()) {
			if n := len(b); n == timedProbeSize || n == singleProbeSize || n == portProbeSize || n == trainProbeSize {
				t.Errorf("a hello with %d IPv6 addresses can have %d bytes", ipv6, n)
			}
		}
	}
}

func TestAPathThatComesIntoUseHasTheUsualTimeToAnswer(t *testing.T) {
	f := newFixture()
	f.census.UpHosts = 1000
	f.reply(Probe{})
	probes := 0
	f.passes = func(Probe) bool {
		probes++
		return false
	}
	f.run(50 * time.Second)
	if probes != 0 || f.State() != Live || f.ReachableUntil() < f.now {
		t.Fatalf("while idle it was sent %d probes, and is %v", probes, f.State())
	}
	f.MarkUsed(f.now, f.now)
	f.run(KeepaliveInterval)
	for _, want := range []State{Live, Fading, Fading, Down} {
		f.run(2 * time.Second)
		if f.State() != want || probes == 0 {
			t.Fatalf("at %v it is %v after %d probes, want %v", time.Duration(f.now), f.State(), probes, want)
		}
	}
	if f.ReachableUntil() > f.now {
		t.Error("it is down, but still reachable")
	}
}

func TestOnlyManyPathsThatAreDownAreProbedLessOften(t *testing.T) {
	for census, want := range map[Census]int{{UpHosts: 1000, DownPaths: 10}: 11, {DownPaths: 1000}: 0} {
		f := newFixture()
		f.passes = func(Probe) bool { return false }
		f.run(SilenceLimit)
		*f.census = census
		probes := 0
		f.passes = func(Probe) bool {
			probes++
			return false
		}
		f.run(55 * time.Second)
		if probes != want {
			t.Errorf("with %+v it was sent %d probes, want %d", census, probes, want)
		}
	}
}

// There is no connection here to measure the round trip. Datagrams start a check every 600 ms.
func TestPortProbesMeasureALongRoundTrip(t *testing.T) {
	const step = 5 * time.Millisecond
	for rtt := 250 * time.Millisecond; rtt < maxPortRTT; rtt += 50 * time.Millisecond {
		f := newFixture()
		var repliesDue []roce.Time
		f.passes = func(p Probe) bool {
			if p.Kind == PortProbe {
				repliesDue = append(repliesDue, f.now.Add(rtt))
			}
			return p.Kind != PortProbe
		}
		sendDatagrams := func(length time.Duration) {
			for elapsed := time.Duration(0); elapsed < length; elapsed += step {
				for len(repliesDue) > 0 && repliesDue[0] <= f.now {
					repliesDue = repliesDue[1:]
					f.reply(Probe{Size: portProbeSize})
				}
				if elapsed%(600*time.Millisecond) == 0 {
					f.CheckDatagramPort(f.now)
				}
				f.run(step)
			}
		}
		sendDatagrams(6 * time.Second)
		rotations := f.ports.rotations[gid.Datagram]
		sendDatagrams(6 * time.Second)
		if more := f.ports.rotations[gid.Datagram] - rotations; more != 0 || f.out.rtt != rtt {
			t.Errorf("a round trip of %v is measured as %v, and the port rotated %d more times", rtt, f.out.rtt, more)
		}
	}
}
