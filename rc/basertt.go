package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// A queue is drained once it has stood for firstDrain, or for drainSpacing
	// round trips if that is longer. While drains teach nothing new, the time
	// between them doubles, up to drainBackoff times that.
	firstDrain   = 200 * time.Millisecond
	drainSpacing = 25
	drainBackoff = 10
	// drainRTTs is long enough for other connections to notice and join in.
	drainRTTs = 4
	// An estimate that is too short to hide a queue needs checking only against
	// a longer route. That is done seldom and briefly, for it stalls the sender.
	checkInterval = 4 * time.Second
	checkRTTs     = 2
	// hiddenQueue is how much of the estimate a drain assumes may be queue.
	hiddenQueue = 5 * time.Millisecond
)

// baseRTT finds the round-trip time without queueing. The least sample is not
// enough: a connection that starts behind a standing queue would take that for
// distance and starve the others, and one whose route grows would starve itself.
//
// So a connection that sees a standing queue, or the losses of one, now and then
// withdraws its own part of it. Others at that bottleneck see the delay fall and
// do the same, and for a moment all can measure the empty path.
type baseRTT struct {
	least time.Duration // the estimate

	delay     time.Duration // queueing, smoothed over rounds
	drainAt   roce.Time     // when to drain if the queue still stands, or 0 if none does
	drainedAt roce.Time
	interval  time.Duration
	fellAt    roce.Time     // end of the last round with half the usual delay
	lostAt    roce.Time     // end of the last round with much loss
	unmoved   time.Duration // what the last drain found, if it changed nothing

	drain drain
}

type drain struct {
	until roce.Time // 0 unless draining
	// From before it began.
	rate       Rate
	least, rtt time.Duration

	found time.Duration // its least sample
}

func (b *baseRTT) draining() bool { return b.drain.until != 0 }

func (b *baseRTT) trusted() bool { return b.least < minTargetDelay/3 }

func (b *baseRTT) shortestInterval() time.Duration { return max(firstDrain, drainSpacing*b.least) }

// pipe returns a window too small to keep any queue.
func (b *baseRTT) pipe() int { return int(b.drain.rate.bytesIn(b.least - hiddenQueue)) }

func (b *baseRTT) sample(rtt time.Duration) {
	b.least, b.drain.found = lowerRTT(b.least, rtt), lowerRTT(b.drain.found, rtt)
}

// round is what the window has seen of one round trip.
type round struct {
	rtt, target    time.Duration // the least sample, and the delay that is allowed
	window         int
	limited, lossy bool
}

// endRound reports whether r is part of a drain, and so says nothing about the window.
func (b *baseRTT) endRound(now roce.Time, r round) bool {
	rtt, target := r.rtt, r.target
	if b.draining() {
		if now >= b.drain.until || b.drain.found < target/4 { // too short to hide a queue
			b.endDrain(now, target)
		}
		return true
	}
	delay := rtt - b.least
	standing := b.drainAt != 0
	join := b.othersDrain(now, delay, target)
	if delay < b.delay/2 {
		b.fellAt = now
	}
	if standing && r.limited && (now >= b.drainAt || join) {
		length := drainRTTs * rtt
		if b.trusted() && !join {
			length = checkRTTs * rtt
		}
		b.drain = drain{
			until: now.Add(length), rate: rateOf(r.window, rtt),
			least: b.least, rtt: b.least + max(b.delay, delay), found: rtt,
		}
		return true
	}
	b.delay += (delay - b.delay) / 8
	if r.lossy {
		b.lostAt = now
	}
	if delay < target/2 && (b.lostAt == 0 || now.Sub(b.lostAt) > firstDrain/2) {
		b.drainAt, b.unmoved = 0, 0
	} else if !standing {
		b.drainAt = now.Add(max(b.interval/2, b.shortestInterval()))
		if b.trusted() {
			b.drainAt = now.Add(checkInterval / 2)
		}
	}
	return false
}

// othersDrain reports whether a steady delay has just fallen. On a busy host it
// falls all the time. A slight fall may be noise anywhere, and is believed only
// when a drain is soon due anyway.
func (b *baseRTT) othersDrain(now roce.Time, delay, target time.Duration) bool {
	since, shortest := now.Sub(b.drainedAt), b.shortestInterval()
	return b.delay > target && now.Sub(b.fellAt) >= firstDrain/2 &&
		(since >= shortest/2 && delay < b.delay/2 || since >= max(b.interval, shortest)/2 && delay < b.delay*3/4)
}

// endDrain raises the estimate if two drains in a row have left the RTT much as
// it was. Then the delay is distance, or a queue that leaves us a small share.
func (b *baseRTT) endDrain(now roce.Time, target time.Duration) {
	d := b.drain
	b.drain, b.drainedAt = drain{}, now
	b.interval = min(2*b.interval, drainBackoff*b.shortestInterval())
	if b.least < d.least-target/4 || b.interval == 0 {
		b.interval = b.shortestInterval()
	}
	b.drainAt = now.Add(b.interval)
	if b.trusted() {
		b.drainAt = now.Add(checkInterval)
	}
	slight := d.rtt / 16
	if d.found-b.least > 4*target {
		slight = d.rtt / 5 // others keep a long queue, and do not drain it
	}
	switch {
	case d.found < d.rtt-slight:
		b.unmoved = 0
	case b.unmoved == 0:
		b.unmoved, b.drainAt = d.found, now.Add(b.shortestInterval())
	default:
		b.least, b.unmoved = max(b.least, min(d.found, b.unmoved)), 0
	}
}
