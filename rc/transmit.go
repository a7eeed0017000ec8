package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// acksPerWindow is how often a full window asks for an ACK, to keep it sliding.
	acksPerWindow = 8
	// windowAllowance is how far repairs and sparse flows may exceed the window.
	// They may at most double a small one.
	windowAllowance = 8 << 10
)

// burst is the state of one call of transmit. Its sizes are bytes on the wire.
type burst struct {
	now      roce.Time
	batch    *roce.Batch
	packet   roce.Packet
	sent     int
	paced    int // how many bytes the pacer allows
	window   int
	overhead int // the headers and seal of each packet
}

// transmit sends a tail loss probe, then lost packets, then new ones.
func (rq *requester) transmit(now roce.Time, b *roce.Batch, quantum int) (more bool) {
	if rq.retry.rnrUntil != roce.Never || !rq.retry.probeDue && !rq.hasData() {
		return false
	}
	rq.dcqcn.advance(now, rq.MaxRate)
	rate, late := rq.pace()
	seal := b.Overhead(&rq.Path)
	rq.segments.mtu = rq.mtu - seal
	t := burst{
		now:      now,
		batch:    b,
		packet:   roce.Packet{PKey: rq.PKey, DestQPN: rq.RemoteQPN},
		paced:    rq.pacer.allowance(now, rate, late),
		window:   rq.window(now),
		overhead: rq.overhead + seal,
	}
	wasIdle := rq.flight.count == 0
	resentBefore := rq.Counters.Retransmitted
	more = rq.fill(&t, quantum)

	rq.pacer.spend(now, rate, t.sent, rq.hasData())
	// A backlog that waits for the CPU, the peer or a rate limit says nothing of the window.
	backlog := 0
	if !more && rq.pacer.holding && rq.rateLimit() == 0 || rq.flight.bytes >= rq.congestion.size() {
		backlog = rq.waiting()
	}
	rq.congestion.onSend(now, rq.flight.bytes, backlog)
	if t.sent > 0 {
		rq.dcqcn.sent(now, t.sent)
		rq.armTimeout(now, wasIdle, rq.Counters.Retransmitted != resentBefore)
		if len(rq.flight.ring) > keptRing {
			rq.scheduleTrim(now)
		}
	}
	return more
}

// window returns how many bytes may be in flight. They may take only half of the
// QP's share of memory, or its queue would have no room and drop every message.
func (rq *requester) window(now roce.Time) int {
	memory := max(rq.Pool.sendShare(rq.isFast(now))/2, initialWindow)
	return min(rq.congestion.size(), rq.creditWindow(), memory)
}

// fill adds packets to the batch, and reports whether it stopped only for the
// quantum or for lack of room.
func (rq *requester) fill(t *burst, quantum int) (more bool) {
	if rq.retry.probeDue {
		fits := rq.sendProbe(t)
		if !fits {
			return true
		}
	}
	for rq.hasData() {
		blocked := rq.blocked(t)
		repair := rq.flight.lost > 0 && (!blocked || rq.mayExceedWindow(t) && t.sent < t.paced)
		fresh := rq.flight.count < rq.span && (!blocked || rq.mayExceedWindow(t) && rq.hasSparse())
		if !repair && !fresh {
			return false
		}
		if t.sent >= max(quantum, 1) {
			return true
		}
		var fits bool
		if repair {
			// Each selective repair asks for an ACK. A go-back-N asks as new data does.
			fits = rq.resend(t, rq.flight.nextLost(), rq.Selective || rq.flight.lost == 1)
		} else {
			fits = rq.sendNew(t, blocked)
		}
		if !fits {
			return true
		}
	}
	return false
}

// blocked reports whether the window or the pacer holds back the next packet.
func (rq *requester) blocked(t *burst) bool {
	// Sending stops only after a packet with AckReq, or no answer would come.
	if rq.unrequested > 0 {
		return false
	}
	// The oldest packet keeps the window from sliding, so its repair does not wait.
	full := rq.flight.bytes >= t.window && rq.flight.at(0).state != lost
	return full || t.sent >= t.paced
}

// mayExceedWindow reports whether a repair, or a packet of a sparse flow, may leave
// although the connection is blocked. In a plain tunnel a sparse flow would not wait
// for another flow's window either. The rate limits of operator and fabric still hold.
func (rq *requester) mayExceedWindow(t *burst) bool {
	rateLimited := rq.rateLimit() > 0 && t.sent >= t.paced
	return rq.Selective && rq.flight.bytes < t.window+min(t.window, windowAllowance) && !rateLimited
}

// hasSparse reports whether the next new packet could be on behalf of a sparse flow.
func (rq *requester) hasSparse() bool {
	return rq.segments.current.sparse || rq.nextSparseFlow() != nil
}

// nextSparseFlow returns a sparse flow whose message could be the next, or nil.
func (rq *requester) nextSparseFlow() *flow {
	current := rq.segments.current
	paused := rq.segments.paused.msg
	switch {
	case current.msg == nil:
		return rq.queue.sparseFlow(paused)
	case rq.Interleave && paused == nil && !current.sparse:
		return rq.queue.sparseFlow(current.msg)
	default:
		return nil
	}
}

// sendNew sends the next message, or more of the current one, as far as the
// next packet with AckReq. It reports false if the batch is full.
func (rq *requester) sendNew(t *burst, blocked bool) bool {
	pause := false
	if rq.segments.current.msg == nil {
		rq.chooseMessage(t.now, blocked)
	} else {
		pause = rq.nextSparseFlow() != nil
	}
	for {
		s := rq.segments.peek(pause)
		psn := rq.flight.oldest.Add(rq.flight.count)
		if rq.Unordered && s.ends() {
			rq.namePredecessor(&s, psn)
		}
		ackReq := s.ends() || rq.flight.count+1 >= rq.span
		fits := rq.emit(t, &s, rq.flight.count, ackReq)
		if !fits {
			return false
		}
		if rq.Unordered && s.ends() {
			rq.lastSends.record(s.msg.Flow, psn)
		}
		rq.flight.push(t.now, s, s.wireSize(t.overhead))
		rq.segments.advance(&s)
		if s.final() {
			rq.Counters.MessagesSent++
		}
		if rq.unrequested == 0 {
			return true
		}
		if s.opcode == roce.OpSendMiddle {
			rq.sendSeries(t, s)
		}
	}
}

// chooseMessage gives the segmenter its next message. Only those of sparse flows
// go while the connection is blocked, or before a paused message resumes.
func (rq *requester) chooseMessage(now roce.Time, blocked bool) {
	var sparse *flow
	paused := rq.segments.paused.msg != nil
	if blocked || paused {
		sparse = rq.nextSparseFlow()
	}
	var m *Message
	switch {
	case sparse != nil:
		m = rq.queue.popSparse(sparse)
	case paused:
		rq.segments.resume()
		return
	default:
		// A backlog in slow start will soon be gone, and is no reason to drop.
		m = rq.queue.pop(now, codelParams{rtt: rq.rtt.smoothed, suspended: rq.congestion.growing()})
	}
	rq.pinned += cap(m.Data)
	rq.segments.current = cursor{msg: m, sparse: sparse != nil}
}

func (rq *requester) resend(t *burst, i int, ackReq bool) bool {
	s := rq.flight.at(i)
	fits := rq.emit(t, &s.segment, i, ackReq || s.final())
	if !fits {
		return false
	}
	paused := t.now.Sub(rq.flight.sentAt) > rq.rtt.smoothed/2
	if rq.Selective && paused {
		rq.samples.lastBeforePause = rq.flight.order
	}
	rq.flight.resend(t.now, s)
	rq.Counters.Retransmitted++
	return true
}

// sendProbe sends a tail loss probe (RFC 8985, section 7), whatever the window and
// the pacer say. The probe is always the latest packet again, because the reply to
// either copy shows the fate of all the others. If that has not helped, it adds the
// oldest, which the peer can accept even when it has no room to hold packets.
func (rq *requester) sendProbe(t *burst) bool {
	latest := rq.flight.latest()
	stuck := rq.retry.unanswered || rq.retry.attempts >= giveUpAttempts
	if stuck && latest != 0 {
		fits := rq.resend(t, 0, true)
		if !fits {
			return false
		}
	}
	fits := rq.resend(t, latest, true)
	if !fits {
		return false
	}
	rq.retry.probeDue = false
	rq.retry.unanswered = true
	rq.loss.probeOrder = rq.flight.order
	return true
}

// emit adds s to the batch, with the PSN of index i. It also asks for an ACK when
// the packet fills the window or the pacer's burst, and acksPerWindow times in a window.
func (rq *requester) emit(t *burst, s *segment, i int, ackReq bool) bool {
	size := s.wireSize(t.overhead)
	s.describe(&t.packet, &rq.segments.immediate)
	t.packet.MigReq = s.resumes || rq.migrated()
	if rq.reth != nil {
		asWrite(&t.packet, rq.reth)
	}
	t.packet.PSN = rq.flight.oldest.Add(i)
	fills := rq.flight.bytes+size >= t.window || t.sent+size >= t.paced
	t.packet.AckReq = ackReq || fills || rq.unrequested+size >= t.window/acksPerWindow
	fits := t.batch.Add(&rq.Path, &t.packet)
	if !fits {
		return false
	}
	t.sent += size
	rq.unrequested += size
	if t.packet.AckReq {
		rq.unrequested = 0
	}
	return true
}

// rateLimit returns the lower of DCQCN's rate and MaxRate, or 0 for none.
func (rq *requester) rateLimit() Rate { return minNonZero(rq.dcqcn.current, rq.MaxRate) }

// pace returns the pacer's rate, and how late a caller may be without losing by it.
// A rate limit is strict, but the pacing of the window must not slow a busy host.
func (rq *requester) pace() (rate Rate, late time.Duration) {
	limit := rq.rateLimit()
	// As in RFC 9002, section 7.7, a burst of up to the initial window is not paced.
	var pacing Rate
	if rq.flight.bytes+rq.waiting() > min(initialWindow, rq.congestion.size()) {
		pacing = rq.congestion.pacingRate(&rq.rtt)
	}
	if limit > 0 {
		return minNonZero(limit, pacing), pacerDepth
	}
	return pacing, max(4*pacerDepth, rq.rtt.minimum()/4)
}
