package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// recentPeriod is half of the longest time for which an extreme value is
	// remembered, so that a change of the route or the load is noticed.
	recentPeriod = 5 * time.Second

	// These are kGranularity and max_ack_delay of RFC 9002. A responder does not
	// delay acknowledgements on purpose, but it sends them at the end of a batch.
	timerGranularity = time.Millisecond
	maxAckDelay      = time.Millisecond
)

// rttEstimator measures the round-trip time as in RFC 9002, section 5. All its
// values are zero before the first sample.
type rttEstimator struct {
	latest, smoothed, variance time.Duration

	// The least samples of the current period and of the one before it.
	currentMin, previousMin time.Duration
	periodEnd               roce.Time
}

func (r *rttEstimator) sample(now roce.Time, rtt time.Duration) {
	r.latest = rtt
	if r.smoothed == 0 {
		r.smoothed = rtt
		r.variance = rtt / 2
	} else {
		r.variance += ((r.smoothed - rtt).Abs() - r.variance) / 4
		r.smoothed += (rtt - r.smoothed) / 8
	}
	if now >= r.periodEnd {
		r.previousMin = r.currentMin
		r.currentMin = 0
		r.periodEnd = now.Add(recentPeriod)
	}
	r.currentMin = minNonZero(r.currentMin, rtt)
}

// minimum returns the least recent sample, which is the RTT without any queue.
func (r *rttEstimator) minimum() time.Duration { return minNonZero(r.currentMin, r.previousMin) }

// showsQueue reports whether the RTT is clearly above its minimum.
func (r *rttEstimator) showsQueue() bool {
	return min(r.smoothed, r.latest)-r.minimum() > max(r.minimum()/8, time.Millisecond)
}

// probeTimeout returns the PTO of RFC 9002, section 6.2.1.
func (r *rttEstimator) probeTimeout() time.Duration {
	return r.smoothed + max(4*r.variance, timerGranularity) + maxAckDelay
}

// Doubtful samples are used once maxDoubtfulRounds round trips have given no other.
const maxDoubtfulRounds = 3

// sampleFilter extends Karn's rule to selective repair. When the sender pauses for half an RTT
// and then resends, the reply may report older packets whose first acknowledgement was lost.
// A sample from those is doubtful: it may include the pause, and make the next pause longer.
// A sample is also doubtful if its acknowledgement arrived while the sender was stalled.
//
// After a rise of the RTT every sample may seem doubtful, so the filter lets them pass once
// several round trips have given no other.
type sampleFilter struct {
	lastBeforePause uint64 // the last transmission before the latest such pause
	rounds          int    // round trips in a row with only doubtful samples
	roundEnd        uint64 // a sample from after this transmission begins the next round trip
}

// accept records a sample from one transmission, and reports whether to use it. The last
// transmission so far is latest.
func (f *sampleFilter) accept(order, latest uint64) (valid bool) {
	if order > f.lastBeforePause {
		f.rounds = 0
		return true
	}
	if order > f.roundEnd {
		f.rounds++
		f.roundEnd = latest
	}
	return f.rounds > maxDoubtfulRounds
}

// minNonZero returns the lower of two values, where zero stands for no value.
func minNonZero[T ~int | ~int64](a, b T) T {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}
