package rc

import (
	"bytes"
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

func TestHoldsAndReports(t *testing.T) {
	p := newPeer(t, selective)
	want := func(why string, s roce.Syndrome, n int, report ...byte) {
		t.Helper()
		if w := p.wantReply(why, s, n); !bytes.Equal(w.Payload, report) {
			t.Fatalf("%s: report %x, want %x", why, w.Payload, report)
		}
	}
	p.writeOnly(0, 2, 3, 10)
	want("packets 2, 3 and 10 are held", roce.NAKSequence, 1, 0, 0b110, 0b10, 0)
	p.wantOnly("nothing passes the hole", 0)
	p.writeOnly(3)
	want("a duplicate is flagged", roce.NAKSequence, 1, 0x80, 0b110, 0b10, 0)
	p.writeOnly(1)
	want("the bitmap starts at the next hole", roce.NAKSequence, 4, 0, 0b1000000, 0, 0)
	p.writeOnly(9, 8, 7, 6, 5, 4)
	want("with no holes it is a standard ACK", roce.ACK, 10)
	p.wantOnly("each once and in order", upTo(1, 10)...)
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

func TestResendsOnlyHoles(t *testing.T) {
	p := inFlightPeer(t, 8)
	p.nak(2, 3, 4, 6)
	p.wantIdle("the holes may only be late")
	if d := p.waitForTimer(); d > ms {
		t.Errorf("waited %v for reordering", d)
	}
	p.wantData("the holes, and nothing above the highest held", 2, 5)
	p.nak(2, 3, 4, 6, 7, 8)
	p.wait(400 * us)
	p.wantIdle("a report that left before the resends arrived condemns none")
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
	p.wantData("two holes", 1, 2)
	p.wait(ms / 10)
	p.nak(1, 2, 3, 4)
	p.waitForTimer()
	p.wantData("the second resend arrived, so the first is lost", 1)
}

func TestLostTailOrReport(t *testing.T) {
	p := inFlightPeer(t, 8)
	p.wait(100 * ms)
	p.wantIdle("on a clean path the peer may only be slow")
	p.waitForTimer()
	if w := p.wantData("one probe, the latest packet", 8); !w[0].AckReq {
		t.Error("the probe has no AckReq")
	}
	p.wait(100 * us)
	p.nak(6, 8)
	p.wantData("its answer shows the rest of the tail", 6, 7)
	if d := p.waitForTimer(); d > 2*ms {
		t.Errorf("on a lossy path the probe waited %v", d)
	}
	p.wantData("a probe for the resends", 7)
}

func TestProbesAreGenerousAgainAfterAWhile(t *testing.T) {
	p := inFlightPeer(t, 1)
	p.waitForTimer()
	p.wantData("a probe", 1)
	p.ack(1)
	p.wait(lossMemory)
	p.send(1, 0)
	p.wantData("a message", 2)
	p.wait(100 * ms)
	p.wantIdle("the loss is forgotten")
}

func TestProbesLearnALongerRoundTrip(t *testing.T) {
	p := inFlightPeer(t, 1)
	p.waitForTimer()
	p.wantData("a probe, after which the path counts as lossy", 1)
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

func TestSilentPeerFailsInAboutASecond(t *testing.T) {
	p := inFlightPeer(t, 4)
	start := p.now
	for p.qp.Err() == nil {
		p.waitForTimer()
		p.read()
	}
	p.wantErr("silence", p.qp.Err(), ErrRetries)
	if d := p.now.Sub(start); d < 990*ms || d > 1300*ms || p.counters.Retransmitted > 30 {
		t.Errorf("failed after %v and %d resends", d, p.counters.Retransmitted)
	}
}

func TestBlackHoleForLargePacketsFails(t *testing.T) {
	p := inFlightPeer(t, 1)
	start := p.now
	for n := 2; p.qp.Err() == nil; n++ {
		if p.now.Sub(start) > 1300*ms {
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

func TestBadReports(t *testing.T) {
	p := inFlightPeer(t, 4)
	for why, r := range map[string]report{
		"holds what was never sent":  {0, 0b10000, 0, 0},
		"holds the one it asks for":  {0, 0b11, 0, 0},
		"holds something far beyond": append(make(report, 4095), 1),
	} {
		err := p.write(roce.Packet{Opcode: roce.OpAcknowledge, Syndrome: roce.NAKSequence, PSN: sendPSN.Add(1), Payload: r})
		p.wantErr(why, err, ErrBadAck)
	}
	p.wait(10 * ms)
	p.wantIdle("they change nothing")
}

func TestPlainConnectionIgnoresReports(t *testing.T) {
	p := newPeer(t)
	p.send(3*testMTU, 0)
	p.read()
	p.nak(0, 1, 2)
	p.wantData("go-back-N", 0, 1, 2)
}
