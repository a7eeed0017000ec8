package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// A queue that has stood for firstDrain is drained, and again every drainInterval.
	firstDrain    = 200 * time.Millisecond
	drainInterval = 2 * time.Second
	// drainRTTs is long enough for other connections to notice and join in.
	drainRTTs = 4
)

// baseRTT finds the round-trip time without queueing. The least sample is not
// enough: a connection that starts behind a standing queue would take that for
// distance and starve the others, and one whose route grows would starve itself.
//
// So a connection that sees a standing queue now and then withdraws its own
// part of it. Others at that bottleneck see the delay fall and do the same, and
// for a moment all can measure the empty path.
type baseRTT struct {
	least time.Duration // the estimate

	delay     time.Duration // queueing, smoothed over rounds
	drainAt   roce.Time     // when to drain if the queue still stands, or 0 if none does
	drainedAt roce.Time

	drainUntil roce.Time     // 0 unless draining
	rate       Rate          // before this drain
	found      time.Duration // least sample of this drain
	foundLast  time.Duration // and of the one before
}

func (b *baseRTT) draining() bool { return b.drainUntil != 0 }

// pipe returns a window a little too small to keep any queue.
func (b *baseRTT) pipe() int { return int(b.rate.bytesIn(b.least) * 3 / 4) }

func (b *baseRTT) sample(rtt time.Duration) {
	b.least, b.found = lowerRTT(b.least, rtt), lowerRTT(b.found, rtt)
}

// endRound takes a round's least RTT. It reports whether the round is part of
// a drain, and so says nothing about the window.
func (b *baseRTT) endRound(now roce.Time, rtt, target time.Duration, window int) bool {
	if b.draining() {
		if now >= b.drainUntil {
			// The estimate rises only when two drains agree.
			b.least, b.foundLast = min(b.found, b.foundLast), b.found
			b.drainUntil, b.drainedAt, b.drainAt = 0, now, now.Add(drainInterval)
		}
		return true
	}
	delay := rtt - b.least
	standing := b.drainAt != 0
	joined := standing && b.delay > target && delay < b.delay*3/4 && now.Sub(b.drainedAt) >= firstDrain
	b.delay += (delay - b.delay) / 8
	switch {
	case joined || standing && now >= b.drainAt:
		b.drainUntil, b.rate = now.Add(drainRTTs*rtt), rateOf(window, rtt)
		b.found, b.foundLast = rtt, max(b.foundLast, b.least)
		return true
	case delay < target/2:
		b.drainAt, b.foundLast = 0, b.least
	case !standing:
		b.drainAt = now.Add(firstDrain)
	}
	return false
}
