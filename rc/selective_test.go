package rc

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"ipoibd/roce"
)

// inFlightPeer returns a selective QP that has measured an RTT of 100 µs with
// packet 0, and sent packets 1 to n that long ago.
func inFlightPeer(t *testing.T, n int) *peer {
	p := newPeer(t, selective)
	p.send(1, 0)
	p.read()
	p.wait(100 * us)
	p.ack(0)
	p.send(n*testMTU, 0)
	p.wantData("a message", upTo(1, n)...)
	p.wait(100 * us)
	return p
}

// wantReplies expects acknowledgements, each written as "ACK packet" or "NAK packet MSN".
func (p *peer) wantReplies(why string, want ...string) {
	p.Helper()
	var got []string
	for _, w := range p.read() {
		switch n := w.PSN.Sub(receivePSN); {
		case w.Opcode != roce.OpAcknowledge || w.Len() != 20:
			p.Fatalf("%s: not a standard acknowledgement: %+v", why, w)
		case w.Syndrome == roce.NAKSequence:
			got = append(got, fmt.Sprintf("NAK %d %06x", n, w.MSN))
		default:
			got = append(got, fmt.Sprint("ACK ", n))
		}
	}
	if !slices.Equal(got, want) {
		p.Fatalf("%s: got %q, want %q", why, got, want)
	}
}

func TestHoldsAndReportsRuns(t *testing.T) {
	p := newPeer(t, selective)
	p.writeOnly(0, 2, 3, 10)
	p.wantReplies("two packets at offset 1, and one at offset 9", "NAK 1 000802", "NAK 1 004801")
	p.wantOnly("nothing passes the gap", 0)
	p.writeOnly(11)
	p.wantReplies("a run is reported again, in case that was lost", "NAK 1 000802", "NAK 1 004802")
	p.writeOnly(12)
	p.wantReplies("and again", "NAK 1 000802", "NAK 1 004803")
	p.writeOnly(13)
	p.wantReplies("but three times is enough", "NAK 1 004804")
	p.writeOnly(3)
	p.wantReplies("unless a duplicate shows otherwise", "NAK 1 000802", "NAK 1 004804", "ACK 0")
	p.writeOnly(1)
	p.wantReplies("offsets count from the next gap", "NAK 4 003004")
	p.writeOnly(9, 8, 7, 6, 5, 4, 4)
	p.wantReplies("no gaps, and an ACK that acknowledges nothing new for the duplicate", "ACK 13", "ACK 13")
	p.writeOnly(4)
	p.wantReplies("one is enough for a duplicate alone", "ACK 13")
	p.wantOnly("each once and in order", upTo(1, 13)...)
}

func TestLongRunIsSplit(t *testing.T) {
	p := newPeer(t, selective)
	p.writeOnly(upTo(1, 2050)...)
	p.wantReplies("a length has 11 bits", "NAK 0 000fff", "NAK 0 400003")
}

func TestRunsOutlastAFullBatch(t *testing.T) {
	p := newPeer(t, selective)
	p.batch = roce.NewBatch(0, 1)
	p.batch.Unsegment()
	p.writeOnly(1, 3, 5)
	p.wantReplies("one NAK in each batch", "NAK 0 000801", "NAK 0 001801", "NAK 0 002801")
}

func TestHoldsOnlyWithinTheWindow(t *testing.T) {
	p := newPeer(t, selective, func(c *Config) { c.Window = 8 * testMTU })
	p.writeOnly(7)
	p.wantErr("beyond the window", p.write(request(roce.OpSendOnly, 8, nil)), ErrSequence)
	p.wantErr("beyond the path MTU", p.write(request(roce.OpSendOnly, 5, pattern(2*testMTU))), ErrSequence)
}

func TestHeldPacketWaitsForABuffer(t *testing.T) {
	p := newPeer(t, selective, smallPool)
	p.wantErr("a start", p.write(request(roce.OpSendFirst, 0, pattern(testMTU))), nil)
	p.writeOnly(2, 3)
	release := p.exhaust()
	p.wantErr("the end", p.write(request(roce.OpSendLast, 1, pattern(1))), nil)
	p.wantReply("the held packet finds no buffer", roce.RNRNAK|rnrTimer, 2)
	p.writeOnly(3)
	p.wantReply("a probe is told so too", roce.RNRNAK|rnrTimer, 2)
	release()
	p.pool.Put(p.qp.Next())
	p.writeOnly(2)
	p.wantReply("the retry frees what is behind", roce.ACK, 3)
	p.wantOnly("each once", 2, 3)
}

func TestResendsOnlyGaps(t *testing.T) {
	p := inFlightPeer(t, 8)
	p.nak(2, 3, 4, 6)
	p.wantIdle("the gaps may only be late")
	if d := p.waitForTimer(); d > ms {
		t.Errorf("waited %v for reordering", d)
	}
	p.wantData("the gaps, and nothing above the highest held", 2, 5)
	p.nak(2, 3, 4, 6, 7, 8)
	p.wait(400 * us)
	p.wantIdle("a NAK that left before the resends arrived marks none as lost")
}

func TestReorderingCostsNoResend(t *testing.T) {
	p := inFlightPeer(t, 8)
	p.nak(1, 2, 3, 4, 5, 6, 7, 8)
	p.wait(500 * us)
	p.ack(8)
	p.wait(time.Second)
	p.wantIdle("the late packet came")
}

func TestLostResend(t *testing.T) {
	p := inFlightPeer(t, 4)
	p.nak(1, 3, 4)
	p.waitForTimer()
	p.wantData("two gaps", 1, 2)
	p.wait(ms / 10)
	p.nak(1, 2, 3, 4)
	p.waitForTimer()
	p.wantData("the second resend arrived, so the first is lost", 1)
}

func TestLostTailOrNAK(t *testing.T) {
	p := inFlightPeer(t, 8)
	if d := p.waitForTimer(); d > 3*ms {
		t.Errorf("the first probe waited %v on a round trip of 0.1 ms", d)
	}
	if w := p.wantData("one probe, the latest packet", 8); !w[0].AckReq {
		t.Error("the probe has no AckReq")
	}
	p.wait(100 * us)
	p.nak(6, 8)
	p.wantData("its answer shows the rest of the tail", 6, 7)
	if d := p.waitForTimer(); d > 5*ms {
		t.Errorf("the second probe waited %v", d)
	}
	p.wantData("a probe for the resends", 7)
}

func TestProbesLearnALongerRoundTrip(t *testing.T) {
	p := inFlightPeer(t, 1)
	p.waitForTimer()
	p.wantData("a probe", 1)
	p.ack(1)
	for n := 2; n < 40; n++ {
		p.send(1, 0)
		for range 50 { // the round trip is now 5 ms
			p.read()
			p.wait(100 * us)
		}
		p.ack(n)
	}
	if n := p.counters.Retransmitted; n > 10 {
		t.Errorf("%d probes: each spoils the sample that would make the next one later", n)
	}
}

func TestALongerRoundTripIsMeasuredThoughEveryRoundHasAResend(t *testing.T) {
	const packets = 4
	const rtt = 2 * time.Second // The timer never backs off this far.
	p := inFlightPeer(t, 1)
	p.ack(1)
	for round := range maxDoubtfulRounds + 1 {
		first := 2 + round*packets
		for range packets {
			p.send(1, 0)
		}
		for range rtt / ms {
			p.read()
			p.wait(ms)
		}
		// The probes have resent the first and the last packet.
		p.ack(first)
		p.ack(first + 1)
		p.ack(first + packets - 1)
	}
	if got := p.qp.requester.rtt.latest; got != rtt {
		t.Errorf("the latest sample is %v, want %v", got, rtt)
	}
}

func TestStalledPeerCostsOnlyProbes(t *testing.T) {
	p := inFlightPeer(t, 40)
	p.waitForTimer()
	p.wantData("the first probe", 40)
	p.waitForTimer()
	p.wantData("the second adds the oldest", 1, 40)
	for n := 1; n <= 40; n++ {
		p.ack(n)
		p.wantIdle("the originals arrive after all")
	}
}

func TestProbesTurnToTheOldestWhenRepairsKeepFailing(t *testing.T) {
	p := inFlightPeer(t, 20)
	p.waitForTimer()
	p.wantData("a probe", 20)
	p.wait(100 * us)
	p.nak(1, 20)
	p.wantData("the repair, which is lost again", upTo(1, 19)...)
	p.waitForTimer()
	p.wantData("a probe", 19)
	p.wait(100 * us)
	p.nak(1, 19, 20)
	p.wait(ms / 2)
	p.wantData("another repair, lost again", upTo(1, 18)...)
	p.waitForTimer()
	p.wantData("probes are answered, but free nothing", 1, 18)
}

func TestBlockedDeviceCausesNoStorm(t *testing.T) {
	p := inFlightPeer(t, 40)
	p.wait(time.Minute)
	p.wantErr("nothing could be tried", p.qp.Err(), nil)
	p.wantData("a single probe after the pause", 40)
	for start := p.now; p.now.Sub(start) < 500*ms; p.read() {
		p.waitForTimer()
	}
	p.wantErr("the pause is not held against the peer", p.qp.Err(), nil)
}

func TestSilentPeerFailsAfterSomeSecondsAndFewResends(t *testing.T) {
	p := inFlightPeer(t, 4)
	start := p.now
	for p.qp.Err() == nil {
		p.waitForTimer()
		p.read()
	}
	p.wantErr("silence", p.qp.Err(), ErrRetries)
	if d := p.now.Sub(start); d < giveUpAfter || d > giveUpAfter+1300*ms || p.counters.Retransmitted > 60 {
		t.Errorf("failed after %v and %d resends", d, p.counters.Retransmitted)
	}
}

func TestBlackHoleForLargePacketsFails(t *testing.T) {
	p := inFlightPeer(t, 1)
	start := p.now
	for n := 2; p.qp.Err() == nil; n++ {
		if p.now.Sub(start) > giveUpAfter+1300*ms {
			t.Fatal("small packets that arrive keep a useless connection alive")
		}
		p.send(1, 0)
		p.read()
		p.nak(1, upTo(2, n)...)
		for range 20 {
			p.wait(500 * us)
			p.read()
		}
	}
}

func TestBadRuns(t *testing.T) {
	p := inFlightPeer(t, 4)
	for why, r := range map[string]run{
		"holds what was never sent":  {3, 2},
		"holds the one it asks for":  {0, 2},
		"is empty":                   {2, 0},
		"holds something far beyond": {selectiveSpan - 1, maxRunLength},
	} {
		p.wantErr(why, p.write(acknowledgement(roce.NAKSequence, 1, r.encode())), ErrBadAck)
	}
	p.wait(3 * ms / 2)
	p.wantIdle("they change nothing")
}

func TestNAKWithoutARunIsGoBackN(t *testing.T) {
	p := inFlightPeer(t, 4)
	p.nak(2)
	p.wantData("the responder could hold nothing", 2, 3, 4)
}

func TestNeedlessResendsLengthenTheWait(t *testing.T) {
	p := inFlightPeer(t, 2)
	p.qp.requester.loss.reorder = 0
	p.nak(1, 2)
	p.wantData("a path that has never reordered is repaired at once", 1)
	p.ack(2)
	p.ack(2)
	p.send(2*testMTU, 0)
	p.read()
	p.wait(100 * us)
	p.nak(3, 4)
	p.wantIdle("the last resend was a duplicate")
}

func TestPlainConnectionIgnoresRuns(t *testing.T) {
	p := newPeer(t)
	p.send(3*testMTU, 0)
	p.read()
	p.nak(0, 1, 2)
	p.wantData("go-back-N", 0, 1, 2)
}

// The worker of a process that was stopped reads the waiting acknowledgements before it sends.
func TestAStallOfTheSenderIsNotTakenForARoundTrip(t *testing.T) {
	const packets = 8
	for _, timersFirst := range []bool{false, true} {
		p := inFlightPeer(t, packets)
		before := p.qp.RTT()
		p.now = p.now.Add(3 * time.Second)
		if timersFirst {
			p.qp.Advance(p.now)
		}
		for n := 1; n <= packets; n++ {
			p.ack(n)
		}
		if p.qp.requester.flight.count != 0 || p.qp.RTT() != before {
			t.Errorf("the RTT went from %v to %v, with %d packets in flight", before, p.qp.RTT(), p.qp.requester.flight.count)
		}
	}
}
