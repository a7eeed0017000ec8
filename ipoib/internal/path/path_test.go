package path

import (
	"net/netip"
	"testing"
	"time"

	"ipoibd/ipoib/internal/gid"
	"ipoibd/roce"
)

// rig is a live path, whose far end answers at once what passes lets through.
type rig struct {
	*Path
	now    roce.Time
	passes func(Event) bool
}

func newRig() *rig {
	e := &gid.Entry{Address: netip.MustParsePrefix("192.0.2.1/24"), MTU: 9000}
	for use := range uint16(gid.Uses) {
		e.Ports[use], e.Spares[use] = []uint16{10 * use}, []uint16{10*use + 1, 10*use + 2, 10*use + 3}
	}
	r := &rig{now: 1, passes: func(Event) bool { return true }}
	r.Path = New(r.now, e, roce.GIDOf(netip.MustParseAddr("192.0.2.2")))
	r.Hear(r.now)
	r.run(time.Second)
	return r
}

func (r *rig) run(d time.Duration) {
	for end := r.now.Add(d); r.now < end; r.now = r.now.Add(5 * time.Millisecond) {
		if r.now >= r.Deadline() {
			r.Advance(r.now)
		}
		for e, ok := r.NextEvent(); ok; e, ok = r.NextEvent() {
			if e.Kind == AskInTrain {
				e.Size = TrainQuestion
			}
			if (e.Kind == Ask || e.Kind == AskAgain || e.Kind == AskInTrain) && r.passes(e) {
				r.Hear(r.now)
				r.Answered(r.now, int(e.Size))
			}
		}
	}
}

func TestSilenceFadesAndThenEndsAPath(t *testing.T) {
	r := newRig()
	r.passes = func(Event) bool { return false }
	for _, want := range []State{Live, Fading, Down} {
		if r.run(5500 * time.Millisecond); r.State() != want {
			t.Fatalf("at %v it is %v, want %v", time.Duration(r.now), r.State(), want)
		}
	}
}

func TestMTUFallsOnlyWhenSmallPacketsPass(t *testing.T) {
	for largest, want := range map[roce.PathMTU]roce.PathMTU{-1: 4096, 1024: 1024, 4096: 4096} {
		r := newRig()
		r.passes = func(e Event) bool { return e.Size <= largest }
		r.Suspect(r.now, r.MTU())
		if r.run(2 * time.Second); r.MTU() != want {
			t.Errorf("when %d bytes pass, the MTU is %d, want %d", largest, r.MTU(), want)
		}
	}
}

func TestOnlyAPromptRepeatTurnsTheSignalPort(t *testing.T) {
	r := newRig()
	for i, step := range []struct {
		after   time.Duration
		message string
		port    uint16
	}{{0, "REQ", 10}, {time.Millisecond, "ARP", 10}, {268 * time.Millisecond, "REQ", 11}, {time.Millisecond, "RTU", 11}, {time.Second, "RTU", 11}} {
		r.now = r.now.Add(step.after)
		if got := r.Signal(r.now, []byte(step.message)).SrcPort; got != step.port {
			t.Errorf("message %d leaves by port %d, want %d", i, got, step.port)
		}
	}
}

func TestDatagramsTurnUntilTheirOwnQuestionIsAnswered(t *testing.T) {
	r := newRig()
	r.passes = func(e Event) bool { return e.By != gid.Datagram || r.Header(gid.Datagram, 0).SrcPort == 22 }
	r.Check(r.now)
	r.Answered(r.now, 0) // some other question's
	if r.run(time.Second); r.Header(gid.Datagram, 0).SrcPort != 22 {
		t.Errorf("datagrams leave by %+v, want the one port that works", r.Header(gid.Datagram, 0))
	}
}

func TestTrainsAreBlamedOnlyWhenSinglePacketsPass(t *testing.T) {
	for _, singlesPass := range []bool{false, true} {
		r := newRig()
		r.passes = func(e Event) bool { return singlesPass && e.Kind != AskInTrain }
		r.SuspectTrains(r.now)
		if r.run(2 * time.Second); r.Spoils() != singlesPass || r.Header(gid.Connection, 0).Single != singlesPass {
			t.Errorf("singles pass: %v, but trains are given up: %v", singlesPass, r.Spoils())
		}
	}
}
