package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// initialProbeTimeout applies until the RTT is known. RFC 9002 waits for a
	// second, but a needless probe costs only one packet.
	initialProbeTimeout = 200 * time.Millisecond
	// RFC 9002 doubles the timeout without bound. Here the probes of one stall are
	// at most maxProbeGap apart, or a quarter of the stall if that is longer, because
	// the caller tries another route at each. No back-off goes past maxBackoff.
	maxProbeGap = 75 * time.Millisecond
	maxBackoff  = giveUpAfter / 4

	// A timeout on a standard connection resends a whole window. So it is long
	// until the path has lost a packet, and again from lossMemory after that.
	cleanPlainTimeout = 750 * time.Millisecond
	lossyPlainTimeout = 10 * time.Millisecond
	lossMemory        = 10 * time.Second

	// A selective connection fails when its oldest packet has been resent
	// giveUpAttempts times, and has waited for both giveUpAfter and giveUpTimeouts.
	giveUpAfter    = 5 * time.Second
	giveUpTimeouts = 8
	giveUpAttempts = 3

	unlimitedRNRRetries = 7
)

// retryState times retransmissions and decides when to give up. Only a transmission
// starts its timer, so a device that stays blocked causes just one timeout.
type retryState struct {
	timeoutAt  roce.Time
	expiredAt  roce.Time // when the timer expired, or 0 once its probe has been sent
	rnrUntil   roce.Time
	lossyUntil roce.Time
	backoff    int // timeouts since the last valid RTT sample (Karn's rule)

	// These start afresh whenever the oldest packet is acknowledged.
	progressAt roce.Time
	blocked    time.Duration // time in which we could not send, or were asked to wait
	attempts   int
	rnrNAKs    int

	probeDue   bool // a timeout has called for a tail loss probe
	unanswered bool // nothing has arrived since the last probe
	rewound    bool // a NAK has been obeyed, with no progress or timeout since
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

// advance runs the timers that are due, and reports whether an acknowledgement has timed out.
func (rq *requester) advance(now roce.Time) (timedOut bool) {
	if now >= rq.loss.checkAt {
		rq.detectLoss(now)
	}
	if now >= rq.retry.timeoutAt {
		timedOut = rq.timeout(now)
	}
	expire(now, &rq.retry.rnrUntil)
	expire(now, &rq.pacer.wakeAt)
	return timedOut
}

// timeoutInterval returns how long to wait for the next acknowledgement: the
// probe timeout of RFC 9002, section 6.2, with exponential back-off.
func (rq *requester) timeoutInterval(now roce.Time) time.Duration {
	base := rq.rtt.probeTimeout()
	measured := rq.rtt.smoothed > 0
	if !measured {
		base = initialProbeTimeout
	}
	ceiling := maxBackoff
	switch {
	case !rq.Selective:
		ceiling = max(cleanPlainTimeout, rq.AckTimeout)
		if measured && now < rq.retry.lossyUntil {
			base = max(base, lossyPlainTimeout, rq.AckTimeout)
		} else {
			base = max(base, ceiling)
		}
	case rq.retry.attempts > 0:
		ceiling = min(max(maxProbeGap, rq.stalled(now)/4), maxBackoff)
	}
	return max(base, min(base<<min(rq.retry.backoff, 12), ceiling))
}

// armTimeout starts the timer after a transmission. New data does not restart
// it, or a trickle of messages would hide a silent peer.
func (rq *requester) armTimeout(now roce.Time, wasIdle, resent bool) {
	r := &rq.retry
	if wasIdle {
		r.progressAt = now
		r.blocked = 0
	}
	if resent && rq.Selective {
		r.attempts++
		if r.expiredAt != 0 {
			r.blocked += now.Sub(r.expiredAt)
			r.expiredAt = 0
		}
	}
	if resent || r.timeoutAt == roce.Never {
		r.timeoutAt = now.Add(rq.timeoutInterval(now))
	}
}

// progress restarts the timer after packets have arrived, which may include the oldest.
func (rq *requester) progress(now roce.Time, oldest bool) {
	r := &rq.retry
	if oldest {
		*r = retryState{progressAt: now, rnrUntil: roce.Never, lossyUntil: r.lossyUntil, backoff: r.backoff}
	}
	r.probeDue = false
	r.unanswered = false
	r.expiredAt = 0
	r.timeoutAt = roce.Never
	if rq.flight.count == 0 {
		rq.loss.checkAt = roce.Never
	} else if r.rnrUntil == roce.Never {
		r.timeoutAt = now.Add(rq.timeoutInterval(now))
	}
}

// timeout handles the retransmission timer. It reports false if no packet was in flight.
func (rq *requester) timeout(now roce.Time) bool {
	r := &rq.retry
	r.expiredAt = r.timeoutAt
	r.timeoutAt = roce.Never
	if rq.flight.bytes == 0 && rq.flight.lost > 0 {
		return false // All packets are waiting to be resent already.
	}
	rq.Counters.AckTimeouts++
	r.backoff++
	r.rewound = false
	if rq.Selective {
		r.probeDue = true
		rq.giveUpIfStuck(r.expiredAt)
		return true
	}
	rq.spendRetry()
	if rq.err == nil {
		r.sawLoss(now)
		// A smaller window also keeps periodic loss from hitting the same packet each time.
		rq.congestion.reduce(now, rq.flight.order, cubicBeta)
		rq.goBackN()
	}
	return true
}

// spendRetry takes one of a standard connection's retries, or fails it.
func (rq *requester) spendRetry() {
	rq.retry.attempts++
	if rq.retry.attempts > rq.Retries {
		rq.fail(ErrRetries)
	}
}

func (rq *requester) giveUpIfStuck(now roce.Time) {
	limit := max(giveUpAfter, giveUpTimeouts*rq.rtt.probeTimeout())
	if rq.retry.attempts >= giveUpAttempts && rq.stalled(now)-rq.retry.blocked >= limit {
		rq.fail(ErrRetries)
	}
}

// notReady handles an RNR NAK, by sending nothing for the time that it names.
func (rq *requester) notReady(now roce.Time, s roce.Syndrome) {
	r := &rq.retry
	if r.rnrUntil != roce.Never {
		return
	}
	r.rnrNAKs++
	if r.rnrNAKs > rq.RNRRetries && rq.RNRRetries < unlimitedRNRRetries {
		rq.fail(ErrRNRRetries)
		return
	}
	r.rnrUntil = now.Add(rnrDelay(s))
	// The peer is alive, so the time and the retries start afresh.
	r.blocked = r.rnrUntil.Sub(r.progressAt)
	r.attempts = 0
	r.backoff = 0
	r.probeDue = false
	r.rewound = false
	r.timeoutAt = roce.Never
	if rq.Selective {
		rq.flight.lose(0)
	} else {
		rq.goBackN()
	}
}

// rnrDelay decodes the timer of an RNR NAK, in which code 0 stands for 32.
func rnrDelay(s roce.Syndrome) time.Duration {
	const unit = 10 * time.Microsecond
	code := int(s & 0x1f)
	if code == 0 {
		code = 32
	}
	return unit * time.Duration(logScale(code))
}
