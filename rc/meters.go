package rc

import (
	"time"

	"ipoibd/roce"
)

// deliveryMeter measures the rate of the last few rounds.
type deliveryMeter struct {
	at    roce.Time // end of the last round
	bytes int
	time  time.Duration
}

// add takes a round. One that took over longest has had a pause, which does not count.
func (m *deliveryMeter) add(now roce.Time, bytes int, longest time.Duration) {
	m.bytes += bytes - m.bytes/4
	m.time += min(now.Sub(m.at), longest) - m.time/4
	m.at = now
}

func (m *deliveryMeter) rate() Rate { return rateOf(m.bytes, max(m.time, time.Microsecond)) }

// jitterPeriod is longer than a busy host keeps a process waiting.
const jitterPeriod = 12 * time.Millisecond

// recentRTT tells a queue from a host that did not run for a while: only a queue
// delays every round, for longer than a scheduler's time slices.
type recentRTT struct {
	since             roce.Time
	current, previous time.Duration // the least of two periods
}

// add takes a round's RTT, and returns the least over at least two rounds and
// a jitterPeriod.
func (r *recentRTT) add(now roce.Time, rtt time.Duration) time.Duration {
	r.current = lowerRTT(r.current, rtt)
	least := lowerRTT(r.current, r.previous)
	if now.Sub(r.since) >= jitterPeriod {
		*r = recentRTT{since: now, previous: r.current}
	}
	return least
}

// depthMemory is how long an overflow tells of a queue's depth.
const depthMemory = 10 * time.Second

// queueDepth finds a queue that overflows before it reaches the target delay.
type queueDepth struct {
	peak       time.Duration // of the delay in the last few rounds
	depth      time.Duration // the peak at the last overflow
	overflowAt roce.Time
}

func (q *queueDepth) add(delay time.Duration) { q.peak = max(delay, q.peak*7/8) }

func (q *queueDepth) overflow(now roce.Time) { q.depth, q.overflowAt = q.peak, now }

// bound lowers target to what the queue holds with ease.
func (q *queueDepth) bound(now roce.Time, target time.Duration) time.Duration {
	if q.overflowAt == 0 || now.Sub(q.overflowAt) > depthMemory {
		return target
	}
	return min(target, max(q.depth/3, minTargetDelay))
}

// lowerRTT returns the lower of two samples, where 0 means none.
func lowerRTT(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
