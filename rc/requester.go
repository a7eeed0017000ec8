package rc

import (
	"time"

	"ipoibd/roce"
)

// requester is the sending half of a QP. This file transmits, ack.go reads the
// peer's replies, and timeout.go acts when none come.
type requester struct {
	*endpoint

	queue    sendQueue
	segments segmenter
	flight   flight
	unasked  int    // bytes sent since the last AckReq
	pinned   int    // memory of the messages that have left the queue and are unacknowledged
	sharing  bool   // it counts among the pool's senders
	reth     []byte // set while an [RDMA]'s message is a WRITE

	loss  lossState
	retry retryState
	rtt   rttState

	window window
	dcqcn  reactionPoint
	pacer  pacer
}

func newRequester(now roce.Time, e *endpoint) requester {
	return requester{
		endpoint: e,
		queue:    sendQueue{pool: e.Pool, counters: e.Counters, mark: e.Mark},
		segments: segmenter{mtu: e.mtu},
		flight:   flight{oldest: e.SendPSN},
		loss:     lossState{reorder: initialReorder, checkAt: roce.Never},
		retry:    retryState{timeoutAt: roce.Never, rnrUntil: roce.Never},
		window:   newWindow(now, e.mtu+e.overhead, e.span, e.WallClock),
		dcqcn:    reactionPoint{params: &e.DCQCN},
		pacer:    pacer{wakeAt: roce.Never},
	}
}

func (rq *requester) send(now roce.Time, m *Message) {
	if !rq.sharing {
		rq.sharing = true
		rq.Pool.senders++
	}
	rq.queue.push(now, m)
	if memory := rq.pinned + rq.queue.memory; memory > rq.Pool.common()/4 {
		rq.queue.shed(max(rq.Pool.sendShare(rq.deliverable(now))-rq.pinned, 0))
	}
	if rq.queue.grown() {
		rq.scheduleTrim(now)
	}
}

// deliverable returns how many bytes the path should deliver soon: in the round
// trips that repairs take, and a pause of a busy host. It is little if the path is
// slow, stalled or untried.
func (rq *requester) deliverable(now roce.Time) int {
	if rq.rtt.smoothed == 0 {
		return 0
	}
	const rounds, longestRound, pause = 4, 100 * time.Millisecond, 40 * time.Millisecond
	rtt := max(rq.rtt.smoothed, rq.stalled(now)/rounds, pause/1000)
	proven := rateOf(min(2*rq.window.lastRound, rq.window.size), rtt).bytesIn(rounds * min(rq.rtt.smoothed, longestRound))
	return int(min(proven+rateOf(rq.window.size, rtt).bytesIn(pause), float64(rq.Pool.limit)))
}

// release frees a message that has left the queue.
func (rq *requester) release(m *Message) {
	rq.pinned -= cap(m.Data)
	rq.Pool.Put(m)
}

func (rq *requester) idle() bool { return rq.flight.count == 0 && !rq.hasData() }

func (rq *requester) contains(matches func(*Message) bool) bool {
	for i := range rq.flight.count {
		if matches(rq.flight.at(i).msg) {
			return true
		}
	}
	return matches(rq.segments.current.msg) || matches(rq.segments.paused.msg) || rq.queue.contains(matches)
}

// close drops the messages that were sent in whole or in part, and returns the rest.
func (rq *requester) close(salvage bool) (unsent []*Message) {
	abandon := func(m *Message) {
		if m != nil && salvage {
			unsent = append(unsent, m)
		} else if m != nil {
			rq.Counters.DroppedClosed++
			rq.Pool.Put(m)
		}
	}
	for rq.flight.count > 0 {
		abandon(rq.flight.pop())
	}
	abandon(rq.segments.paused.msg)
	if c := rq.segments.current; c.msg != nil && c.offset == 0 {
		unsent = append(unsent, c.msg)
	} else {
		abandon(c.msg)
	}
	if rq.sharing {
		rq.Pool.senders--
	}
	rq.segments, rq.pinned, rq.sharing = segmenter{}, 0, false
	return rq.queue.drain(unsent)
}

// interruptAbove is the sending time that a message must have left for another
// to interrupt it. On a fast path none has, and trains stay whole.
const interruptAbove = time.Millisecond

// burst is the state of one call of transmit.
type burst struct {
	now      roce.Time
	batch    *roce.Batch
	packet   roce.Packet
	sent     int // bytes on the wire
	paced    int // how many the pacer allows
	window   int
	overhead int // bytes of headers and seal on each frame
}

// transmit sends tail resends, then lost packets, then new ones.
func (rq *requester) transmit(now roce.Time, b *roce.Batch, quantum int) (more bool) {
	if rq.retry.rnrUntil != roce.Never || !rq.retry.tailOwed && !rq.hasData() {
		return false
	}
	rq.window.wake(now, rq.rtt.smoothed)
	rq.dcqcn.advance(now, rq.MaxRate)
	rate, late := rq.pace(now)
	seal := b.Overhead(&rq.Path)
	rq.segments.mtu = rq.mtu - seal
	t := burst{
		now:      now,
		batch:    b,
		packet:   roce.Packet{PKey: rq.PKey, DestQPN: rq.RemoteQPN},
		paced:    rq.pacer.allowance(now, rate, late),
		window:   rq.burstWindow(),
		overhead: rq.overhead + seal,
	}
	wasIdle, resent := rq.flight.count == 0, rq.Counters.Retransmitted
	more = rq.fill(&t, quantum)

	rq.pacer.spend(now, rate, t.sent, rq.hasData())
	if rq.pacer.holding && rq.rateLimit() == 0 {
		rq.window.limitedAt = now // by its pace
	}
	if t.sent > 0 {
		rq.dcqcn.sent(now, t.sent)
		rq.armTimeout(now, wasIdle, resent != rq.Counters.Retransmitted)
		if len(rq.flight.ring) > keptRing {
			rq.scheduleTrim(now)
		}
	}
	return more
}

func (rq *requester) hasData() bool {
	return rq.flight.lost > 0 || rq.segments.busy() || rq.queue.len > 0
}

func (rq *requester) fill(t *burst, quantum int) (more bool) {
	if rq.retry.tailOwed && !rq.resendTail(t) {
		return true
	}
	for rq.hasData() {
		// Stop only after a packet with AckReq, or no answer would come.
		if rq.unasked == 0 {
			// The oldest packet holds up all delivery, so its repair does not wait.
			if rq.flight.bytes >= t.window && rq.flight.at(0).state != lost {
				rq.window.limitedAt = t.now
				return false
			}
			if t.sent >= t.paced {
				return false
			}
		}
		var fits bool
		switch {
		case rq.flight.lost == 0 && rq.flight.count >= rq.span:
			return false
		case t.sent >= max(quantum, 1):
			return true
		case rq.flight.lost > 0:
			// Each repair asks for an answer. A go-back-N asks like new data.
			fits = rq.resend(t, rq.flight.nextLost(), rq.Selective || rq.flight.lost == 1)
		default:
			fits = rq.sendNew(t)
		}
		if !fits {
			return true
		}
	}
	return false
}

// sendNew sends the next message, or more of the current one, as far as the
// next packet with AckReq. It reports false if the batch is full.
func (rq *requester) sendNew(t *burst) bool {
	pause := false
	if rq.segments.current.msg == nil {
		rq.chooseMessage(t.now)
	} else if rq.Interleave {
		pause = rq.shouldPause()
	}
	for {
		s := rq.segments.peek(pause)
		size := int(s.length) + t.overhead
		if !rq.emit(t, &s, rq.flight.count, s.final() || pause || rq.flight.count+1 >= rq.span) {
			return false
		}
		rq.flight.push(t.now, s, size)
		if rq.segments.advance(&s); s.final() {
			rq.Counters.MessagesSent++
		}
		if rq.unasked == 0 {
			return true
		}
	}
}

// chooseMessage gives the segmenter the queue's next message. While one is paused
// it takes only those that may interrupt, and then resumes.
func (rq *requester) chooseMessage(now roce.Time) {
	var m *Message
	rq.queue.lenient = rq.window.excused(now)
	if paused := rq.segments.paused.msg; paused == nil {
		m = rq.queue.pop(now)
	} else if m = rq.queue.popShort(now, paused); m == nil {
		rq.segments.resume()
		return
	}
	rq.pinned += cap(m.Data)
	rq.segments.begin(m)
}

// shouldPause reports whether a short message would wait long for the current one.
func (rq *requester) shouldPause() bool {
	g := &rq.segments
	if g.paused.msg != nil || len(g.current.msg.Data) <= flowQuantum || rq.queue.len == 0 {
		return false
	}
	rate := lowerRate(rq.rateLimit(), rateOf(rq.window.size, max(rq.rtt.smoothed, time.Microsecond)))
	slow := rq.rtt.smoothed == 0 || float64(g.current.rest()) > rate.bytesIn(interruptAbove)
	return slow && rq.queue.interrupter(g.current.msg) != nil
}

func (rq *requester) resend(t *burst, i int, ask bool) bool {
	s := rq.flight.at(i)
	if !rq.emit(t, &s.segment, i, ask || s.final()) {
		return false
	}
	rq.flight.resend(t.now, s)
	rq.Counters.Retransmitted++
	return true
}

// resendTail answers a timeout, whatever the window and the pacer say. It resends
// the latest packet, since the reply to either copy shows the fate of all the
// others. If that has not helped it adds the oldest, which delivery waits for and
// which the peer can accept even when it has no room to hold packets.
func (rq *requester) resendTail(t *burst) bool {
	i := rq.flight.latest()
	stuck := rq.retry.unanswered || rq.retry.attempts >= giveUpAttempts
	if stuck && i != 0 && !rq.resend(t, 0, true) || !rq.resend(t, i, true) {
		return false
	}
	rq.retry.tailOwed, rq.retry.unanswered, rq.loss.tailOrder = false, true, rq.flight.order
	return true
}

// emit adds s to the batch, with the PSN of index i. It also asks for an ACK when
// the packet fills the window or the pacer's burst, and four times per window,
// to keep it sliding.
func (rq *requester) emit(t *burst, s *segment, i int, ask bool) bool {
	size := int(s.length) + t.overhead
	if s.describe(&t.packet); rq.reth != nil {
		asWrite(&t.packet, rq.reth)
	}
	t.packet.PSN = rq.flight.oldest.Add(i)
	ask = ask || rq.flight.bytes+size >= t.window || t.sent+size >= t.paced || rq.unasked+size >= t.window/4
	t.packet.AckReq = ask
	if !t.batch.Add(&rq.Path, &t.packet) {
		return false
	}
	t.sent += size
	if rq.unasked += size; ask {
		rq.unasked = 0
	}
	return true
}

// rateLimit returns the lower of DCQCN's rate and MaxRate, or 0 for none.
func (rq *requester) rateLimit() Rate { return lowerRate(rq.dcqcn.current, rq.MaxRate) }

// burstWindow lets a lone jumbo packet leave whole, however small the window.
// Its receiver would otherwise keep a large buffer for it for a round trip.
func (rq *requester) burstWindow() int {
	const jumbo = 10 << 10
	if rq.flight.count == 0 && !rq.segments.busy() && rq.queue.bytes <= jumbo {
		return max(rq.window.size, jumbo)
	}
	return rq.window.size
}

// pace returns the pacer's rate, and how late a caller may be without losing by it.
// The window's pace is no promise to anyone, and must not slow a busy host.
func (rq *requester) pace(now roce.Time) (rate Rate, late time.Duration) {
	limit, own := rq.rateLimit(), rq.window.paceRate(now)
	if limit > 0 {
		return lowerRate(limit, own), pacerDepth
	}
	return own, max(4*pacerDepth, rq.window.path.base.rtt()/4)
}

// lowerRate returns the lower of two limits, where 0 means none.
func lowerRate(a, b Rate) Rate {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}
