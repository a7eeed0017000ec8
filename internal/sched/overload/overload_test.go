package overload

import (
	"testing"
	"time"

	"ipoibd/roce"
)

const (
	start = roce.Time(time.Minute)
	quick = time.Millisecond
	slow  = 400 * time.Millisecond
)

func peer(n int) roce.GID { return roce.GID{0: 0x20, 15: byte(n)} }

func wantWait(t *testing.T, when string, got, want time.Duration) {
	t.Helper()
	if got != want {
		t.Errorf("%s: the wait is %v, want %v", when, got, want)
	}
}

func TestALinkIsSlowOnlyWhileNearlyAllPeersAre(t *testing.T) {
	var d Detector
	for n := range 100 {
		d.Answered(start, peer(n%6), slow)
	}
	wantWait(t, "with six slow peers", d.Wait(start), 0)
	d.Answered(start, peer(6), slow)
	wantWait(t, "with seven", d.Wait(start), 3*slow)
	wantWait(t, "for another peer", d.WaitFor(start, peer(99)), 3*slow)
	d.Answered(start, peer(7), quick)
	wantWait(t, "after one quick answer", d.Wait(start), 3*slow)
	d.Answered(start, peer(8), quick)
	wantWait(t, "after two", d.Wait(start), 0)

	for n := range 8 {
		d.Answered(start, peer(n), time.Minute)
	}
	wantWait(t, "after very slow answers", d.Wait(start), maxWait)
	later := start.Add(linkLife)
	wantWait(t, "when they are old", d.Wait(later), 0)
	d.Answered(later, peer(0), slow)
	wantWait(t, "after one new answer", d.Wait(later), 0)
}

func TestOnlyAMeasuredRoundTripShowsThatOnePeerIsSlow(t *testing.T) {
	var d Detector
	d.Answered(start, peer(1), slow)
	wantWait(t, "after an answer that may be to a repeat", d.WaitFor(start, peer(1)), 0)
	d.Measured(start, peer(1), slow)
	wantWait(t, "after a slow round trip", d.WaitFor(start, peer(1)), 3*slow)
	wantWait(t, "for another peer", d.WaitFor(start, peer(2)), 0)
	wantWait(t, "when it is old", d.WaitFor(start.Add(peerLife), peer(1)), 0)
	d.Answered(start, peer(1), quick)
	wantWait(t, "after a quick answer", d.WaitFor(start, peer(1)), 0)
	if len(d.peers) != 0 {
		t.Errorf("%d peers are still recorded", len(d.peers))
	}
}

func TestDistantPeersDoNotMakeALinkSlow(t *testing.T) {
	var d Detector
	for n := range 8 {
		d.Measured(start, peer(n), slow)
		d.Measured(start, peer(n), slow+slow/10)
		d.Answered(start, peer(n), slow)
	}
	wantWait(t, "for a distant peer", d.WaitFor(start, peer(0)), 0)
	wantWait(t, "for another peer", d.WaitFor(start, peer(99)), 0)
	d.Measured(start, peer(0), 2*slow)
	wantWait(t, "after a later answer than usual", d.WaitFor(start, peer(0)), 6*slow)
	d.Measured(start, peer(1), time.Minute)
	d.Measured(start, peer(1), time.Minute)
	wantWait(t, "after answers too late for any distance", d.WaitFor(start, peer(1)), maxWait)
}
