package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// Until a path has lost a packet, silence most likely means a peer that is
	// not running just now: a busy host, or an emulated one.
	cleanTailTimeout  = 150 * time.Millisecond
	cleanPlainTimeout = 750 * time.Millisecond
	// On a lossy path a needless tail resend costs one packet, but a needless
	// go-back-N a whole window.
	lossyTailTimeout  = 500 * time.Microsecond
	lossyPlainTimeout = 10 * time.Millisecond
	// lossMemory is how long a path counts as lossy after its last loss.
	lossMemory = 10 * time.Second
	// maxTailBackoff keeps tail resends close enough to outlast heavy loss. In a long
	// stall they thin out, to a quarter of its length: the peer may be overloaded.
	maxTailBackoff = 75 * time.Millisecond
	stallBackoff   = 4
	// longWait is more than a few losses in a row explain.
	longWait = 500 * time.Millisecond

	// A selective connection fails when its oldest packet has survived both
	// this time, or giveUpRTOs if that is longer, and this many resends. To give up
	// on a slow peer would only make it more work, as a new connection.
	giveUpAfter    = 5 * time.Second
	giveUpRTOs     = 8
	giveUpAttempts = 3

	unlimitedRNRRetries = 7
)

// rttState is the estimator of RFC 6298.
type rttState struct{ smoothed, variance time.Duration }

func (r *rttState) sample(rtt time.Duration) {
	if r.smoothed == 0 {
		r.smoothed, r.variance = rtt, rtt/2
		return
	}
	r.variance += ((r.smoothed - rtt).Abs() - r.variance) / 4
	r.smoothed += (rtt - r.smoothed) / 8
}

func (r *rttState) timeout() time.Duration { return r.smoothed + max(4*r.variance, r.smoothed/4) }

// retryState times resends and decides when to give up. Only a transmission
// starts its timer, so a device that stays blocked causes just one timeout.
type retryState struct {
	timeoutAt  roce.Time
	expiredAt  roce.Time // when the timer fell due, or 0 once that was acted on
	rnrUntil   roce.Time
	progressAt roce.Time     // when the oldest packet became the oldest
	excused    time.Duration // time since then in which we could not send, or the peer asked us to wait
	lossyUntil roce.Time
	lastWait   time.Duration // for the last acknowledgement, if that was long and needed a resend
	backoff    int           // timeouts since the last RTT sample (Karn's rule)
	attempts   int           // retries since progressAt
	rnrNAKs    int           // since progressAt
	tailOwed   bool          // a timeout has called for a tail resend
	unanswered bool          // nothing has arrived since the last one
	rewound    bool          // a NAK has been obeyed, with no progress or timeout since
}

func (r *retryState) sawLoss(now roce.Time) { r.lossyUntil = now.Add(lossMemory) }

func (rq *requester) stalled(now roce.Time) time.Duration {
	if rq.flight.count == 0 {
		return 0
	}
	return now.Sub(rq.retry.progressAt)
}

func (rq *requester) deadline() roce.Time {
	return min(rq.retry.timeoutAt, rq.retry.rnrUntil, rq.loss.checkAt, rq.pacer.wakeAt)
}

// advance runs the timers that are due.
func (rq *requester) advance(now roce.Time) {
	if now >= rq.loss.checkAt {
		rq.detectLoss(now)
	}
	if now >= rq.retry.timeoutAt {
		rq.timeout(now)
	}
	expire(now, &rq.retry.rnrUntil)
	expire(now, &rq.pacer.wakeAt)
}

// timeoutInterval returns how long to wait for the next acknowledgement.
func (rq *requester) timeoutInterval(now roce.Time) time.Duration {
	clean, lossy, ceiling := cleanTailTimeout, lossyTailTimeout, rq.tailCeiling(now)
	if !rq.Selective {
		clean, lossy = max(cleanPlainTimeout, rq.AckTimeout), max(lossyPlainTimeout, rq.AckTimeout)
		ceiling = clean
	}
	floor := clean
	if now < rq.retry.lossyUntil && rq.rtt.smoothed > 0 {
		floor = lossy
	}
	measured := rq.rtt.timeout()
	return min(max(measured, floor)<<min(rq.retry.backoff, 12), max(ceiling, floor, 2*measured))
}

// tailCeiling bounds the back-off of a selective connection. A packet that was sent
// twice gives no RTT, so a peer that has become slow can be measured only if the next
// is given longer than the last took.
func (rq *requester) tailCeiling(now roce.Time) time.Duration {
	stall := rq.stalled(now) / stallBackoff
	if rq.rtt.smoothed == 0 {
		stall *= 2
	}
	if rq.retry.attempts == 0 {
		stall = max(stall, 2*rq.retry.lastWait)
	}
	return min(max(maxTailBackoff, stall), giveUpAfter/stallBackoff)
}

// armTimeout starts the timer after a transmission. New data does not restart
// it, or a trickle of messages would hide a silent peer.
func (rq *requester) armTimeout(now roce.Time, wasIdle, resent bool) {
	r := &rq.retry
	if wasIdle {
		r.progressAt, r.excused = now, 0
	}
	if resent && rq.Selective {
		r.attempts++
		if r.expiredAt != 0 {
			r.excused, r.expiredAt = r.excused+now.Sub(r.expiredAt), 0
		}
	}
	if resent || r.timeoutAt == roce.Never {
		r.timeoutAt = now.Add(rq.timeoutInterval(now))
	}
}

// progress notes that packets have arrived; oldest says that the oldest has.
func (rq *requester) progress(now roce.Time, oldest bool) {
	r := &rq.retry
	r.tailOwed, r.unanswered, r.timeoutAt, r.expiredAt = false, false, roce.Never, 0
	if oldest {
		if r.lastWait = 0; r.attempts > 0 && now.Sub(r.progressAt) >= longWait {
			r.lastWait = now.Sub(r.progressAt)
		}
		r.progressAt, r.excused, r.attempts, r.rnrNAKs, r.rewound = now, 0, 0, 0, false
		r.rnrUntil = roce.Never
	}
	if rq.flight.count == 0 {
		rq.loss.checkAt = roce.Never
	} else if r.rnrUntil == roce.Never {
		r.timeoutAt = now.Add(rq.timeoutInterval(now))
	}
}

func (rq *requester) timeout(now roce.Time) {
	r := &rq.retry
	r.expiredAt, r.timeoutAt = r.timeoutAt, roce.Never
	if rq.flight.bytes == 0 && rq.flight.lost > 0 {
		return // all are waiting to be resent already
	}
	rq.Counters.AckTimeouts++
	r.backoff++
	r.rewound = false
	if rq.Selective {
		r.tailOwed = true
		rq.giveUpIfStuck(r.expiredAt)
		// A timeout makes a clean path count as lossy, but does not prolong that:
		// the short timeouts of a lossy path often fire with nothing lost.
		if now >= r.lossyUntil {
			r.lossyUntil = now.Add(lossMemory)
		}
	} else if rq.spendRetry() {
		r.sawLoss(now)
		rq.window.timeout(now, rq.flight.order)
		rq.rewind()
	}
}

// spendRetry takes one of a plain connection's retries, or fails it.
func (rq *requester) spendRetry() bool {
	if rq.retry.attempts++; rq.retry.attempts > rq.Retries {
		rq.fail(ErrRetries)
	}
	return rq.err == nil
}

func (rq *requester) giveUpIfStuck(now roce.Time) {
	patience := max(giveUpAfter, giveUpRTOs*rq.rtt.timeout())
	if rq.retry.attempts >= giveUpAttempts && rq.stalled(now)-rq.retry.excused >= patience {
		rq.fail(ErrRetries)
	}
}

// notReady handles an RNR NAK: send nothing for the time that it names.
func (rq *requester) notReady(now roce.Time, s roce.Syndrome) {
	r := &rq.retry
	if r.rnrUntil != roce.Never {
		return
	}
	if r.rnrNAKs++; r.rnrNAKs > rq.RNRRetries && rq.RNRRetries < unlimitedRNRRetries {
		rq.fail(ErrRNRRetries)
		return
	}
	r.rnrUntil = now.Add(rnrDelay(s))
	// The peer is alive, so the time and the retries start afresh.
	r.excused, r.attempts, r.backoff = r.rnrUntil.Sub(r.progressAt), 0, 0
	r.tailOwed, r.rewound, r.timeoutAt = false, false, roce.Never
	if rq.Selective {
		rq.flight.lose(0)
	} else {
		rq.rewind()
	}
}

// rnrDelay decodes an RNR timer. From code 2 the times run 2, 3, 4, 6, 8, 12…
// in units of 10 µs, and code 0 continues the series as if it were 32.
func rnrDelay(s roce.Syndrome) time.Duration {
	const unit = 10 * time.Microsecond
	code := int(s & 0x1f)
	switch code {
	case 0:
		code = 32
	case 1:
		return unit
	}
	return unit * time.Duration(2+code&1) << (code/2 - 1)
}
