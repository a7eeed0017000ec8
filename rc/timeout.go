package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// Until a path has lost a packet, silence most likely means a peer that is
	// not running just now: a busy host, or an emulated one.
	cleanProbeTimeout = 150 * time.Millisecond
	cleanPlainTimeout = 750 * time.Millisecond
	// On a lossy path a needless probe costs one packet, but a needless
	// go-back-N a whole window.
	lossyProbeTimeout = 500 * time.Microsecond
	lossyPlainTimeout = 10 * time.Millisecond
	// lossMemory is how long a path counts as lossy after its last loss.
	lossMemory = 10 * time.Second
	// maxProbeBackoff leaves enough probes, before giving up, to outlast heavy loss.
	maxProbeBackoff = 75 * time.Millisecond

	// A selective connection fails when its oldest packet has survived both
	// this time, or giveUpRTOs if that is longer, and this many resends.
	giveUpAfter    = time.Second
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

// retryState times resends and decides when to give up. Its timer runs from
// transmissions, never from expiries, so a blocked device piles nothing up.
type retryState struct {
	timeoutAt  roce.Time
	expiredAt  roce.Time // when the timer fell due, or 0 once that was acted on
	rnrUntil   roce.Time
	progressAt roce.Time     // when the oldest packet became the oldest
	excused    time.Duration // the part of the time since then that is not the path's fault
	lossyUntil roce.Time
	backoff    int  // timeouts since the last RTT sample (Karn's rule)
	attempts   int  // retries since progressAt
	rnrNAKs    int  // since progressAt
	probe      bool // one is owed
	unanswered bool // nothing has arrived since the last one
	rewound    bool // a NAK has been obeyed, with no progress or timeout since
}

func (r *retryState) sawLoss(now roce.Time) { r.lossyUntil = now.Add(lossMemory) }

// timeoutInterval returns how long to wait for the next acknowledgement.
func (q *QP) timeoutInterval(now roce.Time) time.Duration {
	clean, lossy, ceiling := cleanProbeTimeout, lossyProbeTimeout, maxProbeBackoff
	if !q.cfg.Selective {
		clean, lossy = max(cleanPlainTimeout, q.cfg.AckTimeout), max(lossyPlainTimeout, q.cfg.AckTimeout)
		ceiling = clean
	}
	floor := clean
	if now < q.retry.lossyUntil && q.rtt.smoothed > 0 {
		floor = lossy
	}
	measured := q.rtt.timeout()
	return min(max(measured, floor)<<min(q.retry.backoff, 12), max(ceiling, floor, 2*measured))
}

// armTimeout starts the timer after a transmission. New data does not restart
// it, or a trickle of messages would hide a silent peer.
func (q *QP) armTimeout(now roce.Time, wasIdle, resent bool) {
	r := &q.retry
	if wasIdle {
		r.progressAt, r.excused = now, 0
	}
	if resent && q.cfg.Selective {
		r.attempts++
		if r.expiredAt != 0 {
			r.excused, r.expiredAt = r.excused+now.Sub(r.expiredAt), 0
		}
	}
	if resent || r.timeoutAt == roce.Never {
		r.timeoutAt = now.Add(q.timeoutInterval(now))
	}
}

// progress notes that packets have arrived; oldest says that the oldest has.
func (q *QP) progress(now roce.Time, oldest bool) {
	r := &q.retry
	r.probe, r.unanswered, r.timeoutAt, r.expiredAt = false, false, roce.Never, 0
	if oldest {
		r.progressAt, r.excused, r.attempts, r.rnrNAKs, r.rewound = now, 0, 0, 0, false
		r.rnrUntil = roce.Never
	}
	if q.flight.count == 0 {
		q.loss.checkAt = roce.Never
	} else if r.rnrUntil == roce.Never {
		r.timeoutAt = now.Add(q.timeoutInterval(now))
	}
}

func (q *QP) timeout(now roce.Time) {
	r := &q.retry
	r.expiredAt, r.timeoutAt = r.timeoutAt, roce.Never
	if q.flight.bytes == 0 && q.flight.lost > 0 {
		return // all are waiting to be resent already
	}
	q.cfg.Counters.AckTimeouts++
	r.backoff++
	r.rewound = false
	if q.cfg.Selective {
		r.probe = true
		q.giveUpIfStuck(r.expiredAt)
		// Probes that are quick to come are often needless. They must not keep
		// a path lossy for ever.
		if now >= r.lossyUntil {
			r.lossyUntil = now.Add(lossMemory)
		}
	} else if q.spendRetry() {
		r.sawLoss(now)
		q.window.timeout(q.flight.order)
		q.rewind()
	}
}

// spendRetry takes one of a plain connection's retries, or fails it.
func (q *QP) spendRetry() bool {
	if q.retry.attempts++; q.retry.attempts > q.cfg.Retries {
		q.fail(ErrRetries)
	}
	return q.err == nil
}

func (q *QP) giveUpIfStuck(now roce.Time) {
	patience := max(giveUpAfter, giveUpRTOs*q.rtt.timeout())
	if q.retry.attempts >= giveUpAttempts && q.Stalled(now)-q.retry.excused >= patience {
		q.fail(ErrRetries)
	}
}

// notReady handles an RNR NAK: send nothing for the time that it names.
func (q *QP) notReady(now roce.Time, s roce.Syndrome) {
	r := &q.retry
	if r.rnrUntil != roce.Never {
		return
	}
	if r.rnrNAKs++; r.rnrNAKs > q.cfg.RNRRetries && q.cfg.RNRRetries < unlimitedRNRRetries {
		q.fail(ErrRNRRetries)
		return
	}
	r.rnrUntil = now.Add(rnrDelay(s))
	// The peer is alive, so the time and the retries start afresh.
	r.excused, r.attempts, r.backoff = r.rnrUntil.Sub(r.progressAt), 0, 0
	r.probe, r.rewound, r.timeoutAt = false, false, roce.Never
	if q.cfg.Selective {
		q.flight.lose(0)
	} else {
		q.rewind()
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
