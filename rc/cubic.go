package rc

import (
	"math"
	"time"

	"ipoibd/roce"
)

const (
	// The constants of RFC 9438, section 4.1.1 and 4.3.
	cubicC     = 0.4
	cubicBeta  = 0.7
	cubicAlpha = 3 * (1 - cubicBeta) / (1 + cubicBeta)

	// The rest belong to the departures that [cubic] lists.
	maxBeta           = 0.8
	backlogRounds     = 2
	minSegment        = 2 << 10
	minWindowSegments = 2
	initialWindow     = 32 << 10
	referenceRTT      = 25 * time.Millisecond
	maxInitialScale   = 4
	slowStartMargin   = 4
	lossMargin        = 2
	slowStartAfter    = time.Second
	emptyPathGrowth   = 0.05

	// pacedRTT is the round trip from which a window is too long for one burst.
	pacedRTT = 2 * time.Millisecond
)

// cubic is the congestion window of RFC 9438, in bytes on the wire.
//
// The connection is a tunnel. What it carries is either TCP, which has a window
// of its own, or traffic that a plain tunnel would not hold back at all. So the
// window should restrain only a sender that has a backlog, and that is the reason
// for most of these departures from the RFC:
//
//  1. Not every loss is congestion. A [lossClassifier] excuses random loss, which
//     the connection repairs so that the traffic in it need not slow down.
//  2. A random loss that is taken for congestion should cost little. So, as in
//     H-TCP, a short queue lowers the window by as little as a fifth. And while the
//     path shows no queue, the window grows by at least 5 % in a round trip.
//  3. A sender has a backlog once the window has limited it for two rounds. Until
//     then it keeps a margin, so that a longer RTT does not create one. Slow start
//     goes on up to four times what is in flight, and begins again after a second
//     with no limit and no congestion. A loss that is not severe only lowers the
//     window to twice the most that was recently in flight.
//  4. Idle time and timeouts do not shrink the window. The TCP inside restarts
//     slowly by itself if it is set to, and a timeout sends only a probe.
//  5. The initial window is 32 KiB, since one message may be 64 KiB. As in TCP
//     Hybla, it is scaled by the RTT over 25 ms, here by at most four. That is
//     repeated if the RTT jumps in slow start.
//  6. A segment counts as at least 2 KiB. The usual path MTU of 1024 makes more
//     packets, and so more losses, than TCP would have at the same rate.
//
// There is no HyStart, because the TCP inside has its own, and slow start here
// only follows what is in flight. As in RFC 7661, congestion avoidance goes on
// while at least half of the window is in use.
type cubic struct {
	window, floor, ceiling float64
	packet, segment        float64
	slowStart              bool

	// The current epoch of congestion avoidance, in the terms of the RFC.
	maxWindow  float64       // W_max
	renoWindow float64       // W_est
	k          float64       // K, in seconds
	elapsed    time.Duration // t, without the time that was application-limited
	ackedAt    roce.Time

	// recoveryEnd is the last transmission before the latest reduction. Losses up
	// to it belong to the same congestion event.
	recoveryEnd uint64
	reducedFrom float64 // the window before that reduction
	losses      lossClassifier

	// A round ends when a transmission after roundEnd is acknowledged.
	roundEnd        uint64
	round, previous round
	limitedRounds   int       // in a row, before the current one
	peak            recentMax // of the bytes in flight
	busyAt          roce.Time // when there last was a backlog or congestion
}

// round is what was seen during one round trip.
type round struct {
	flight  int  // the most bytes in flight
	limited bool // there was more to send than the window allowed
}

// newCubic returns a window for packets of a size, with at most span in flight.
func newCubic(packet, span int) cubic {
	segment := max(packet, minSegment)
	c := cubic{
		floor:     float64(min(minWindowSegments*segment, span*packet)),
		ceiling:   float64(span * packet),
		packet:    float64(packet),
		segment:   float64(segment),
		slowStart: true,
	}
	c.setWindow(initialWindow)
	return c
}

func (c *cubic) size() int { return int(c.window) }

func (c *cubic) setWindow(bytes float64) { c.window = min(max(bytes, c.floor), c.ceiling) }

// limited reports whether the window has held data back within the last round trip.
func (c *cubic) limited() bool { return c.round.limited || c.previous.limited }

// growing reports whether the window is what holds data back, and can still double.
func (c *cubic) growing() bool { return c.slowStart && c.limited() && c.window < c.ceiling }

// used returns the most bytes that were in flight within the last round trip.
func (c *cubic) used() float64 { return float64(max(c.round.flight, c.previous.flight)) }

// backedOff reports whether the window is still well below what it was reduced from.
func (c *cubic) backedOff() bool { return c.window < c.reducedFrom*(1+cubicBeta)/2 }

// pacingRate spreads the window over a round trip (RFC 9002, section 7.7). It
// returns zero if the sender has met no limit lately, or if the path is too short.
func (c *cubic) pacingRate(rtt *rttEstimator) Rate {
	if c.slowStart && !c.limited() || rtt.minimum() < pacedRTT {
		return 0
	}
	gain := 1.25
	if c.slowStart {
		gain = 2
	}
	return rateOf(int(gain*c.window), min(rtt.smoothed, rtt.latest))
}

// onSend records how many bytes are in flight, and how many more are waiting.
func (c *cubic) onSend(now roce.Time, flight, waiting int) {
	if now.Sub(c.busyAt) >= slowStartAfter {
		c.slowStart = true
	}
	c.round.flight = max(c.round.flight, flight)
	c.peak.add(now, flight)
	if flight+waiting >= c.size() {
		c.round.limited = true
		c.busyAt = now
	}
}

// onRTT takes a sample of the round-trip time, and the sample before it or zero.
func (c *cubic) onRTT(rtt, before time.Duration) {
	// Our own queue raises the RTT gradually, so a jump means a longer path.
	if !c.slowStart || rtt <= before*3/2 {
		return
	}
	scaled := initialWindow * min(float64(rtt)/float64(referenceRTT), maxInitialScale)
	if scaled > c.window {
		c.setWindow(scaled)
		c.limitedRounds = 0
	}
}

// onAck takes packets that have arrived. The last transmission so far is latest.
func (c *cubic) onAck(now roce.Time, d delivery, latest uint64, rtt *rttEstimator) {
	sinceLastAck := min(now.Sub(c.ackedAt), rtt.smoothed)
	c.ackedAt = now
	if d.order > c.recoveryEnd {
		queue := rtt.showsQueue()
		c.losses.onDelivered(d.packets, c.backedOff() && !queue)
		if c.slowStart {
			c.setWindow(max(c.window, min(c.window+float64(d.bytes), slowStartMargin*c.used())))
		} else if c.used() >= c.window/2 {
			c.elapsed += sinceLastAck
			c.avoidCongestion(float64(d.bytes), rtt.smoothed, queue)
		}
	}
	if d.order > c.roundEnd {
		c.endRound(latest)
	}
}

// avoidCongestion grows the window as in sections 4.2 to 4.5 of the RFC.
func (c *cubic) avoidCongestion(acked float64, rtt time.Duration, queue bool) {
	alpha := cubicAlpha
	if c.renoWindow >= c.maxWindow {
		alpha = 1
	}
	c.renoWindow += alpha * c.segment * acked / c.window

	t := (c.elapsed + rtt).Seconds() - c.k
	target := min(c.maxWindow+cubicC*c.segment*t*t*t, 1.5*c.window)
	growth := max(target/c.window-1, 0)
	if !queue {
		growth = max(growth, emptyPathGrowth)
	}
	c.setWindow(max(c.window+growth*acked, c.renoWindow))
}

func (c *cubic) endRound(latest uint64) {
	if c.round.limited {
		c.limitedRounds++
	} else {
		c.limitedRounds = 0
	}
	c.previous = c.round
	c.round = round{}
	c.roundEnd = latest
}

// onLoss takes the loss of one transmission. The last so far is latest.
func (c *cubic) onLoss(now roce.Time, order, latest uint64, rtt *rttEstimator) {
	if order <= c.recoveryEnd {
		return
	}
	queue := rtt.showsQueue()
	cause := c.losses.onLoss(order, c.window/c.packet, queue, c.backedOff() && !queue)
	backlog := c.limitedRounds >= backlogRounds
	switch {
	case cause == randomLoss:
	case cause == queueLoss && backlog:
		withoutQueue := float64(rtt.minimum()) / float64(rtt.smoothed)
		c.reduce(now, latest, min(max(withoutQueue, cubicBeta), maxBeta))
	case cause == severeLoss || backlog:
		c.reduce(now, latest, cubicBeta)
	default:
		c.busyAt = now
		c.setWindow(c.trimmed())
		c.beginEpoch(c.window)
	}
}

// trimmed returns the window without the part that is far beyond recent use.
func (c *cubic) trimmed() float64 {
	return min(c.window, max(lossMargin*c.peak.value(), initialWindow))
}

// reduce multiplies the window by beta after a congestion event (sections 4.6 and 4.7).
func (c *cubic) reduce(now roce.Time, latest uint64, beta float64) {
	before := c.trimmed()
	maxWindow := before
	if before < c.maxWindow {
		maxWindow = before * (1 + cubicBeta) / 2 // fast convergence
	}
	c.setWindow(beta * before)
	c.beginEpoch(maxWindow)
	c.recoveryEnd = latest
	c.busyAt = now
	c.reducedFrom = before
}

// beginEpoch starts congestion avoidance from the current window toward maxWindow.
func (c *cubic) beginEpoch(maxWindow float64) {
	c.slowStart = false
	c.maxWindow = maxWindow
	c.renoWindow = c.window
	c.k = math.Cbrt((maxWindow - c.window) / c.segment / cubicC)
	c.elapsed = 0
}

// recentMax is the highest value of the last one or two recentPeriods.
type recentMax struct {
	current, previous int
	periodEnd         roce.Time
}

func (r *recentMax) add(now roce.Time, value int) {
	if now >= r.periodEnd {
		*r = recentMax{previous: r.current, periodEnd: now.Add(recentPeriod)}
	}
	r.current = max(r.current, value)
}

func (r *recentMax) value() float64 { return float64(max(r.current, r.previous)) }
