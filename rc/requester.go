package rc

import (
	"time"

	"ipoibd/roce"
)

// requester is the sending half of a QP. It transmits in transmit.go, reads the
// peer's replies in ack.go, and acts on their absence in timeout.go.
type requester struct {
	*endpoint

	queue       sendQueue
	segments    segmenter
	flight      flight
	lastSends   lastSends
	unrequested int    // bytes sent since the last AckReq
	pinned      int    // memory of the messages that have left the queue and are unacknowledged
	reth        []byte // set while an [RDMA]'s message is a WRITE

	loss    lossState
	retry   retryState
	rtt     rttEstimator
	samples sampleFilter

	congestion cubic
	credits    int
	dcqcn      reactionPoint
	pacer      pacer
}

func newRequester(e *endpoint) requester {
	return requester{
		endpoint:   e,
		queue:      sendQueue{pool: e.Pool, counters: e.Counters, mark: e.Mark},
		segments:   segmenter{mtu: e.mtu},
		flight:     flight{oldest: e.SendPSN},
		loss:       lossState{reorder: initialReorder, checkAt: roce.Never},
		retry:      retryState{timeoutAt: roce.Never, rnrUntil: roce.Never},
		congestion: newCubic(e.mtu+e.overhead, e.span),
		credits:    unlimitedCredits,
		dcqcn:      reactionPoint{params: &e.DCQCN},
		pacer:      pacer{wakeAt: roce.Never},
	}
}

// send queues m, and drops messages if that takes more than the QP's share of the pool.
func (rq *requester) send(now roce.Time, m *Message) {
	rq.queue.push(now, m)
	share := rq.Pool.sendShare(rq.isFast(now))
	rq.queue.shrinkTo(min(max(share-rq.pinned, 0), maxQueued))
	if rq.queue.grown() {
		rq.scheduleTrim(now)
	}
}

// isFast reports whether the connection soon frees the memory that it is given.
// One that is slow, stalled or not yet measured does not.
func (rq *requester) isFast(now roce.Time) bool {
	const fastRate = 20 * Mbit
	if rq.rtt.smoothed == 0 {
		return false
	}
	roundTrip := max(rq.rtt.smoothed, rq.stalled(now)/2, time.Microsecond)
	return rateOf(rq.congestion.size(), roundTrip) >= fastRate
}

// release frees a message that has left the queue.
func (rq *requester) release(m *Message) {
	rq.pinned -= cap(m.Data)
	rq.Pool.Put(m)
}

func (rq *requester) idle() bool { return rq.flight.count == 0 && !rq.hasData() }

func (rq *requester) hasData() bool {
	return rq.flight.lost > 0 || rq.segments.busy() || rq.queue.len > 0
}

// waiting returns about how many bytes have yet to be sent or resent.
func (rq *requester) waiting() int {
	return rq.flight.lost*rq.mtu + rq.segments.current.rest() + rq.segments.paused.rest() + rq.queue.bytes
}

func (rq *requester) contains(matches func(*Message) bool) bool {
	for i := range rq.flight.count {
		if matches(rq.flight.at(i).msg) {
			return true
		}
	}
	return matches(rq.segments.current.msg) || matches(rq.segments.paused.msg) || rq.queue.contains(matches)
}

// close returns the messages that were never transmitted. It drops those that
// were, in whole or in part, unless it is asked to return them too.
func (rq *requester) close(returnSent bool) (messages []*Message) {
	abandon := func(m *Message) {
		switch {
		case m == nil:
		case returnSent:
			messages = append(messages, m)
		default:
			rq.Counters.DroppedClosed++
			rq.Pool.Put(m)
		}
	}
	hasGap := map[uint32]bool{} // by flow
	for rq.flight.count > 0 {
		s := rq.flight.at(0)
		if s.state != held {
			hasGap[s.msg.Flow] = true
		}
		m := rq.flight.pop()
		if m != nil && rq.Unordered && !hasGap[m.Flow] {
			rq.Pool.Put(m) // The peer has delivered it past the gaps of other flows.
		} else {
			abandon(m)
		}
	}
	abandon(rq.segments.paused.msg)
	current := rq.segments.current
	if current.msg != nil && current.offset == 0 {
		messages = append(messages, current.msg)
	} else {
		abandon(current.msg)
	}
	rq.segments = segmenter{}
	rq.pinned = 0
	return rq.queue.drain(messages)
}
