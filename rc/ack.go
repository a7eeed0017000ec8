package rc

import (
	"fmt"
	"time"

	"ipoibd/roce"
)

// lossState finds lost packets on a selective connection, in the manner of
// RACK (RFC 8985): a packet is lost once one that was sent after it has
// arrived, and a reordering window has passed.
type lossState struct {
	arrived    uint64        // order of the latest transmission known to have arrived
	reach      int           // packets from the oldest to the highest that is held
	probeOrder uint64        // order of the last tail loss probe
	reorder    time.Duration // the reordering window
	checkAt    roce.Time
}

// initialReorder is the first reordering window. It shrinks with each loss and
// grows with each needless retransmission.
const initialReorder = time.Millisecond

// delivery sums up the packets that one acknowledgement is the first to report.
type delivery struct {
	packets, bytes int

	// These describe the one that was sent last.
	order  uint64
	sentAt roce.Time
	resent bool
}

func (d *delivery) add(s *sentPacket) {
	if s.state == held {
		return
	}
	d.packets++
	d.bytes += int(s.size)
	if s.order > d.order {
		d.order = s.order
		d.sentAt = s.sentAt
		d.resent = s.resent
	}
}

func (rq *requester) receiveAck(now roce.Time, p *roce.Packet) error {
	// An ACK includes its PSN. A NAK acknowledges all before its own.
	acked := p.PSN.Sub(rq.flight.oldest)
	unsent := acked >= rq.flight.count
	if p.Syndrome.IsACK() {
		acked++
	}
	var r run
	if rq.Selective && p.Syndrome == roce.NAKSequence {
		r = decodeRun(p.MSN)
	}
	switch {
	case acked < 0:
		return nil // A later acknowledgement has overtaken it.
	case unsent || acked+r.end() > rq.flight.count || (r.offset == 0) != (r.length == 0):
		return ErrBadAck
	}
	// An ACK that acknowledges nothing new reports a duplicate. Unless a probe
	// explains it, we took a late packet for a lost one, and should wait longer.
	if p.Syndrome.IsACK() && acked == 0 && rq.loss.arrived > rq.loss.probeOrder {
		rq.loss.reorder = min(max(2*rq.loss.reorder, rq.rtt.smoothed/4), max(rq.rtt.smoothed, initialReorder))
	}
	rq.acknowledge(now, acked, r)
	if !p.Syndrome.IsRNR() {
		rq.resendDiscarded()
	}

	switch {
	case p.Syndrome.IsACK():
		if rq.Credits {
			rq.credits = decodeCredits(p.Syndrome)
		}
	case p.Syndrome.IsRNR():
		rq.Counters.RNRNAKsReceived++
		rq.notReady(now, p.Syndrome)
	case p.Syndrome == roce.NAKSequence:
		rq.Counters.SequenceNAKsReceived++
		if r.length == 0 {
			rq.sequenceError(now)
		}
	default:
		rq.fail(fmt.Errorf("%w with NAK %#x", ErrRemote, uint8(p.Syndrome)))
	}
	return nil
}

// acknowledge retires the oldest packets, and records that those of r are held.
func (rq *requester) acknowledge(now roce.Time, acked int, r run) {
	var d delivery
	f := &rq.flight
	for range acked {
		d.add(f.at(0))
		psn := f.oldest
		m := f.pop()
		if m != nil {
			rq.lastSends.forget(m.Flow, psn)
			rq.release(m)
		}
	}
	for i := r.offset; i < r.end(); i++ {
		s := f.at(i)
		d.add(s)
		f.set(s, held)
	}
	rq.loss.reach = max(rq.loss.reach-acked, r.end())

	// A packet that was sent twice gives no RTT, since either copy may have arrived.
	if d.packets > 0 && !d.resent {
		rq.measureRTT(now, d)
	}
	if acked > 0 || d.packets > 0 {
		rq.progress(now, acked > 0)
	}
	if d.packets == 0 {
		return
	}
	rq.congestion.onAck(now, d, f.order, &rq.rtt)
	if rq.Selective {
		rq.loss.arrived = max(rq.loss.arrived, d.order)
		if rq.loss.reach > 0 || d.order == rq.loss.probeOrder && f.count > 0 {
			// The check waits for Transmit, as more NAKs of this reply may follow.
			rq.loss.checkAt = now
		}
	}
}

// measureRTT takes an RTT sample from packets that were sent only once.
func (rq *requester) measureRTT(now roce.Time, d delivery) {
	rtt := max(now.Sub(d.sentAt), 1)
	// Even a doubtful sample may mean a longer path, for which the window must grow at once.
	rq.congestion.onRTT(rtt, rq.rtt.latest)
	// If the timer has expired and no tail loss probe has been sent yet, this process has been stalled.
	overdue := now >= rq.retry.timeoutAt || rq.retry.probeDue
	if rq.Selective && overdue {
		rq.samples.lastBeforePause = rq.flight.order
	}
	valid := rq.samples.accept(d.order, rq.flight.order)
	if valid {
		rq.rtt.sample(now, rtt)
		rq.retry.backoff = 0
	}
}

// resendDiscarded marks the oldest packets as lost if they were reported as held.
// The responder would have accepted them by now, so it must have discarded them.
func (rq *requester) resendDiscarded() {
	for i := 0; i < rq.flight.count && rq.flight.at(i).state == held; i++ {
		rq.flight.lose(i)
	}
}

// detectLoss marks the packets that are overdue, and sets a timer for the next one.
func (rq *requester) detectLoss(now roce.Time) {
	l := &rq.loss
	f := &rq.flight
	l.checkAt = roce.Never
	// Packets above the highest that is held may still be on their way, even if a
	// later retransmission seems to have arrived, because that may have been its
	// original. Only a probe, whose original was the last packet sent, covers them all.
	reach := l.reach
	if l.arrived == l.probeOrder {
		reach = f.count
	}
	rtt := min(rq.rtt.latest, rq.rtt.smoothed)
	found := false
	for i := range reach {
		s := f.at(i)
		if s.state != inFlight || s.order >= l.arrived {
			continue
		}
		due := s.sentAt.Add(rtt + l.reorder)
		// The oldest packet and the one before a run are surely missing. Any other
		// may be in a run whose NAK was lost, which the next two replies will repeat.
		if i > 0 && i+1 < f.count && f.at(i+1).state != held {
			due = due.Add(2 * rtt / acksPerWindow)
		}
		if now < due {
			l.checkAt = min(l.checkAt, due)
			continue
		}
		f.lose(i)
		rq.congestion.onLoss(now, s.order, f.order, &rq.rtt)
		found = true
	}
	if found {
		l.reorder -= l.reorder / 8
		rq.giveUpIfStuck(now)
	}
}

// sequenceError handles a NAK that says only where to start again.
func (rq *requester) sequenceError(now roce.Time) {
	if rq.retry.rewound || rq.retry.rnrUntil != roce.Never {
		return // Packets from before the last go-back-N have caused it.
	}
	if !rq.Selective {
		rq.retry.sawLoss(now)
		rq.spendRetry()
	}
	if rq.err != nil {
		return
	}
	// Go-back-N wastes all that is in flight, so even a random loss calls for less.
	if rq.flight.at(0).order > rq.congestion.recoveryEnd {
		rq.congestion.reduce(now, rq.flight.order, cubicBeta)
	}
	rq.goBackN()
	rq.retry.rewound = true
}

// goBackN marks all that is in flight to be sent again.
func (rq *requester) goBackN() {
	for i := range rq.flight.count {
		if rq.flight.at(i).state == inFlight {
			rq.flight.lose(i)
		}
	}
	rq.unrequested = 0
	rq.retry.timeoutAt = roce.Never
}
