package secure

import (
	"slices"
	"testing"
	"time"

	"ipoibd/roce"
)

func TestLostKeyMessagesAreMadeGood(t *testing.T) {
	for _, kind := range []messageType{initiationType, responseType, helloType} {
		for lost := range 4 {
			r := newRig(t, 2)
			r.loseSome(kind, lost)
			r.hosts[0].meet(r.hosts[1], 2*time.Second)
		}
	}
	// The second hello alone: the responder sends by the session, and the initiator has yet to.
	r := newRig(t, 2)
	r.lose = func(p *parcel) bool {
		return p.is(helloType) && p.path.Src == r.hosts[1].gid && r.now < roce.Time(1200*ms)
	}
	r.hosts[0].meet(r.hosts[1], 500*ms)
}

func TestAWrongKeyDrawsNoAnswerAndNoState(t *testing.T) {
	r := newRig(t, 2)
	a, b := r.hosts[0], r.hosts[1]
	a.reload(keyB)
	for range 50 {
		a.seal(b.gid)
		a.seal(group)
		r.run(100 * ms)
	}
	b.want("an initiation", r.first(initiationType), ErrWrongKey)
	b.want("a beacon", r.first(beaconType), ErrWrongKey)
	b.want("a broadcast", a.seal(group), ErrNoSession)
	b.want("clear text", encode(nil, roce.Path{Src: a.gid, Dst: b.gid}, ud.Packet(0x48, nil)), ErrClearText)
	if r.run(time.Second); len(b.events) > 0 || b.guard.peers.len > 0 {
		t.Fatalf("events %v, and %d peers", b.events, b.guard.peers.len)
	}

	// Once b wants a session too, each can tell the other from a dead host.
	a.seal(b.gid)
	b.seal(a.gid)
	if r.run(2 * time.Second); a.state(b) != WrongKey || b.state(a) != WrongKey {
		t.Errorf("states %v and %v", a.state(b), b.state(a))
	}
	if r.run(hintLife); a.state(b) != Silent {
		t.Errorf("the hint has outlived its sender")
	}
}

func TestAForgedHintDoesNotOutweighASession(t *testing.T) {
	a, b := newPair(t)
	junk := *a.first(initiationType)
	junk.data[len(junk.data)-1]++
	before := len(a.sent)
	a.run(time.Second)
	b.want("junk", &junk, ErrWrongKey)
	if a.run(time.Second); b.state(a) != Encrypted || len(a.sent) != before {
		t.Errorf("state %v, after %d answers", b.state(a), len(a.sent)-before)
	}
}

func TestWhatIsWithheldAcrossARestartDoesNotOpen(t *testing.T) {
	for restarts := range 2 {
		a, b := newPair(t)
		unicast, broadcast := a.seal(b.gid), a.seal(group)
		a.run(time.Second)
		a.hosts[restarts].restart(0)
		a.meet(b, 2*time.Second)
		b.want("a packet", unicast, ErrNoSession)
		b.want("a broadcast", broadcast, []error{ErrNoSession, ErrReplayed}[restarts])
		b.want("a new broadcast", a.seal(group), nil)
	}
}

func TestARestartEndsTheSessionsOfEveryPath(t *testing.T) {
	r := newRig(t, 3)
	a, b, second := r.hosts[0], r.hosts[1], r.hosts[2]
	second.guard.self = a.guard.self // another address of the same run
	a.meet(b, time.Second)
	second.meet(b, time.Second)
	withheld := second.seal(b.gid)
	a.restart(0)
	a.meet(b, time.Second)
	b.want("a packet by the other path", withheld, ErrNoSession)
}

func TestAReplayedInitiationLeavesNothing(t *testing.T) {
	a, b := newPair(t)
	recorded := slices.Clone(a.sent)
	replay := func() {
		for _, p := range recorded {
			if p.path.Dst == b.gid {
				_ = b.open(&p)
			}
		}
	}
	sent := b.events[Send]
	replay()
	if a.run(time.Second); b.events[Send] != sent {
		t.Error("it was answered")
	}

	// A host that has restarted cannot know, and answers the true sender once.
	b.restart(0)
	replay()
	a.run(unconfirmedLife + time.Second)
	replay()
	if a.run(time.Second); b.events[Send] != 1 || b.events[Abandoned] != 1 || len(b.events) != 2 || b.state(a) != Silent {
		t.Errorf("events %v, state %v", b.events, b.state(a))
	}
	if a.run(forgetAfter); b.guard.peers.len > 0 && b.state(a) != Encrypted {
		t.Error("the peer is not forgotten")
	}

	// Nor does it hold up a true handshake.
	b.restart(0)
	replay()
	b.meet(a, 5*latency)
}

// These are the bounds that docs/security.md gives.
func TestWhatAReplayDrawsFromAHostThatHasRestarted(t *testing.T) {
	a, b := newPair(t)
	a.seal(group)
	a.run(time.Second)
	initiation, beacon := *a.first(initiationType), *a.first(beaconType)
	a.lose = func(*parcel) bool { return true }
	replay := func(p *parcel, span time.Duration) (sent int) {
		before := b.events[Send]
		for end := a.now.Add(span); a.now < end; a.run(latency) {
			_ = b.open(p)
		}
		return b.events[Send] - before
	}

	b.restart(0)
	if n := replay(&initiation, unconfirmedLife+time.Second); n == 0 || n > 1+int(unconfirmedLife/serveInterval) {
		t.Errorf("an initiation has drawn %d responses", n)
	}
	if n := replay(&initiation, time.Minute); n > 0 || b.state(a) != Silent {
		t.Errorf("later it has drawn %d more, and the state is %v", n, b.state(a))
	}

	b.restart(0)
	if n := replay(&beacon, time.Minute); n != 3 || b.state(a) != Silent {
		t.Errorf("a beacon has drawn %d initiations, and the state is %v", n, b.state(a))
	}
}

func TestAClockMayBeSetBack(t *testing.T) {
	a, b := newPair(t)
	future := a.first(initiationType)
	a.restart(-24 * time.Hour)
	a.meet(b, time.Second)

	// Its old stamps, replayed, are higher than any that it now gives.
	a.run(challengeInterval)
	_ = b.open(future)
	a.run(latency)
	a.reload(keyB, keyA)
	b.reload(keyA, keyB)
	if a.run(2 * time.Second); !a.guard.peers.at(b.gid)[0].sending().key.Equal(keyB) {
		t.Error("it can no longer renew its session")
	}
}

// Each has seen a stamp of the other's earlier run, and so takes its initiations for replays.
func TestBothClocksMayBeSetBack(t *testing.T) {
	a, b := newPair(t)
	fromA := a.first(initiationType)
	var fromB *parcel
	a.lose = func(p *parcel) bool {
		if p.is(initiationType) {
			fromB = p
		}
		return true
	}
	b.restart(0)
	b.seal(a.gid)
	a.run(latency)
	a.restart(-24 * time.Hour)
	b.restart(-24 * time.Hour)
	_, _ = a.open(fromB), b.open(fromA)
	a.run(latency)
	a.lose = func(*parcel) bool { return false }
	for range 100 {
		a.seal(b.gid)
		b.seal(a.gid)
		a.run(100 * ms)
	}
	if a.state(b) != Encrypted || b.state(a) != Encrypted {
		t.Errorf("after ten seconds they are %v and %v", a.state(b), b.state(a))
	}
}

// flow sends unicast and broadcast both ways, with every packet late by a
// round trip, and returns the key IDs that it has seen.
func flow(a, b *host, interval, span time.Duration) map[keyID]bool {
	a.Helper()
	ids := map[keyID]bool{}
	for end := a.now.Add(span); a.now < end; a.run(interval) {
		packets := []*parcel{a.seal(b.gid), a.seal(group), b.seal(a.gid), b.seal(group)}
		a.run(2 * latency)
		for i, p := range packets {
			[]*host{b, a}[i/2].want("a packet", p, nil)
			ids[idOf(p.data)] = true
		}
	}
	return ids
}

func TestKeysAreRenewedByTime(t *testing.T) {
	a, b := newPair(t)
	old := []*parcel{a.seal(b.gid), a.seal(group)}
	a.lose = func(*parcel) bool { return a.random.Uint64()%4 == 0 }
	if ids := flow(a, b, 100*ms, 3*renewAfter+time.Minute); len(ids) < 4*4 {
		t.Errorf("only %d keys were used", len(ids))
	}
	for _, p := range old {
		b.want("a packet under the first keys", p, ErrNoSession)
	}
}

func TestKeysAreRenewedByVolume(t *testing.T) {
	a, b := newPair(t)
	for _, k := range []*sealer{a.guard.peers.at(b.gid)[0].sending().sealer, a.guard.own.using.Load()} {
		k.wear.Store(wornSteps - 1)
		k.counters[groupStream].Store(wornSteps*wearStep - 5)
	}
	if ids := flow(a, b, 50*ms, routineLead+2*time.Second); len(ids) != 4+3 {
		t.Errorf("%d keys were used, want a new session and a new group secret", len(ids))
	}
}

func TestRotationLosesNothingAndExpelsTheOldKey(t *testing.T) {
	for _, pause := range []time.Duration{latency, 300 * ms, 6 * time.Second} {
		r := newRig(t, 3)
		a, b, expelled := r.hosts[0], r.hosts[1], r.hosts[2]
		a.meet(b, time.Second)
		a.meet(expelled, time.Second)
		r.lose = func(*parcel) bool { return r.random.Uint64()%8 == 0 }
		for _, file := range [][]Key{{keyA, keyB}, {keyB, keyA}, {keyB}} {
			for _, h := range []*host{a, b} {
				h.reload(file...)
				flow(a, b, 0, pause)
			}
		}
		flow(a, b, 0, 5*time.Second-min(2*pause, 5*time.Second))
		a.want("from a host with the old key", expelled.seal(a.gid), ErrNoSession)
		a.want("its broadcast", expelled.seal(group), ErrNoSession)
		expelled.want("a broadcast to it", a.seal(group), ErrNoSession)
		if a.seal(expelled.gid) != nil {
			t.Error("it is still sent packets")
		}
	}
}

func TestABeaconBringsStrangersTogether(t *testing.T) {
	r := newRig(t, 2)
	a, b := r.hosts[0], r.hosts[1]
	b.want("before they have met", a.seal(group), ErrNoSession)
	r.run(6 * latency)
	b.want("afterwards", a.seal(group), nil)
	b.want("the beacon again", r.first(beaconType), ErrReplayed)
}

// Overload looks like this. Handshakes that displaced each other would never end.
func TestCrossedHandshakesEndOnASlowPath(t *testing.T) {
	for _, delay := range []time.Duration{200 * ms, time.Second, 3 * time.Second} {
		r := newRig(t, 2)
		a, b := r.hosts[0], r.hosts[1]
		for r.delay = delay; a.state(b) != Encrypted || b.state(a) != Encrypted; r.run(latency) {
			a.seal(b.gid)
			if b.seal(a.gid); r.now.Sub(0) > 2*time.Second+4*delay {
				t.Fatalf("no session with a delay of %v", delay)
			}
		}
		if n := a.events[Abandoned] + b.events[Abandoned]; n > 0 {
			t.Errorf("%d handshakes were in vain", n)
		}
	}
}

func TestManySlowPeersDrawFewHandshakes(t *testing.T) {
	r := newRig(t, 41)
	hub := r.hosts[0]
	for _, h := range r.hosts[1:] {
		hub.meet(h, time.Second)
	}
	r.run(time.Second)
	r.sent, r.delay = nil, 5*time.Second
	for range 30 {
		for _, h := range r.hosts[1:] {
			hub.seal(h.gid)
		}
		r.run(100 * ms)
	}
	troubled := map[roce.GID]bool{}
	for _, p := range r.sent {
		troubled[p.path.Dst] = true
	}
	if len(troubled) == 0 || len(troubled) > 16 {
		t.Errorf("%d of 40 peers were tested within 3 s", len(troubled))
	}
}
