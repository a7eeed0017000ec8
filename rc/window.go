package rc

import (
	"math"
	"time"

	"ipoibd/roce"
)

const (
	// A connection may keep queued in the network what it sends in the target
	// delay, and queueShare more. The first part rides out the jitter of hosts
	// at any speed. The second makes connections converge on equal rates, and
	// holds a place in a queue that a loss-based TCP keeps full.
	minTargetDelay = time.Millisecond
	queueShare     = 16 << 10

	// jitterPeriod is longer than a busy host keeps a process waiting.
	jitterPeriod = 12 * time.Millisecond

	// Below fullShareRate that share would take long to send, so it shrinks with
	// the root of the rate.
	fullShareRate = 50 * Mbit

	// Every message waits while a loss is repaired, so a start must not overflow
	// a slow link. Where rounds are short, small steps cost little: the window
	// takes doublingTime to double, or grows by an eighth in each round.
	initialWindow    = 6 << 10
	doublingTime     = 4 * time.Millisecond
	restartWindow    = 80 << 10 // a whole message, with its headers
	minWindowPackets = 2
	// idleRestart is the silence after which the window is no longer trusted.
	idleRestart = time.Second

	// A queue can be too shallow to show as delay. So it is congestion too when
	// one packet in heavyLoss is lost, or one in clusteredLoss close behind
	// another, as an overflow does. Both are judged over lossSample packets,
	// enough that 5 % of random loss looks like neither.
	heavyLoss     = 8
	clusteredLoss = 32
	lossSample    = 256
	lossCut       = 0.3
	// A round that loses at most one packet in lightLoss raises no suspicion.
	lightLoss = 64

	// pacedRTT is the round trip from which a window is too long for one burst.
	pacedRTT = 2 * time.Millisecond
)

// window is the congestion window. Once per round trip it estimates from the
// delay how many of its bytes are queued, and moves halfway to what is allowed,
// like FAST TCP. Loss alone changes nothing, unless it looks like an overflow.
type window struct {
	size, floor, ceiling int
	packet               int  // the size of a full one
	step                 int  // the most that the next round may add
	cautious             bool // congestion has cost packets, so steps lengthen slowly
	usedAt               roce.Time

	// A round ends when a packet that was sent during it arrives.
	roundStart                uint64        // order of the last transmission before it
	roundRTT                  time.Duration // its least sample
	limited                   bool          // the window has held data back in this round
	roundDelivered, roundLost int           // packets

	lastRound int // bytes that the last round delivered

	cutOrder  uint64 // losses up to here have been answered
	lostOrder uint64 // of the last loss
	sample    lossCount

	recent recentRTT
	base   baseRTT
}

type lossCount struct{ packets, lost, clustered int }

func (c lossCount) congested() bool {
	n := max(c.packets, lossSample)
	return c.lost > n/heavyLoss || c.clustered > n/clusteredLoss
}

// worrying reports whether the sample so far looks like one that ends congested.
func (c lossCount) worrying() bool { return c.lost > 2+c.packets/(2*heavyLoss) }

func newWindow(now roce.Time, packet, span int) window {
	w := window{packet: packet, ceiling: span * packet, usedAt: now}
	w.floor = min(minWindowPackets*packet, w.ceiling)
	w.size = min(max(initialWindow, w.floor), w.ceiling)
	w.step = w.size
	return w
}

// limit returns the most bytes to have in flight.
func (w *window) limit() int {
	if w.base.draining() {
		return min(max(w.base.pipe(), w.floor), w.size)
	}
	return w.size
}

// paceRate returns the rate that spreads the window over half a round trip, or
// 0 if the path is too short to need that.
func (w *window) paceRate() Rate {
	if w.base.least < pacedRTT {
		return 0
	}
	return 2 * rateOf(w.size, w.base.least)
}

// wake notes that there is data to send.
func (w *window) wake(now roce.Time) {
	if now.Sub(w.usedAt) >= idleRestart && w.size > restartWindow {
		w.size, w.step, w.cautious = restartWindow, restartWindow, false
	}
	w.usedAt = now
}

// lose notes the loss of a transmission; clustered says that the next was lost too.
func (w *window) lose(order uint64, clustered bool) {
	if order <= w.cutOrder {
		return
	}
	w.roundLost++
	w.sample.packets++
	w.sample.lost++
	if clustered || order == w.lostOrder+2 {
		w.sample.clustered++
	}
	w.lostOrder = order
}

// delivered notes arrivals up to transmission order, when latest is the last
// one made. An rtt of 0 is no sample.
func (w *window) delivered(now roce.Time, packets int, order, latest uint64, rtt time.Duration) {
	w.roundDelivered += packets
	if order > w.cutOrder {
		w.sample.packets += packets
	}
	if rtt > 0 {
		w.roundRTT = lowerRTT(w.roundRTT, rtt)
		w.base.sample(rtt)
	}
	if order <= w.roundStart {
		return
	}
	if w.sample.congested() {
		w.cut(float64(w.size), latest)
		w.base.unmoved = 0 // a delay that comes with overflows is no distance
	} else if w.roundRTT > 0 {
		w.adjust(now, latest)
	}
	if w.sample.packets >= lossSample {
		w.sample = lossCount{}
	}
	w.size = min(max(w.size, w.floor), w.ceiling)
	w.roundStart, w.roundRTT, w.lastRound = latest, 0, w.roundDelivered*w.packet
	w.limited, w.roundDelivered, w.roundLost = false, 0, 0
}

func (w *window) adjust(now roce.Time, latest uint64) {
	target := max(minTargetDelay, w.base.least/8)
	if w.base.endRound(now, round{w.roundRTT, target, w.size, w.limited, w.lossy()}) {
		return
	}
	steady := w.recent.add(now, w.roundRTT)
	delay := max(steady-w.base.least, 0)
	room := w.room(w.roundRTT, target)
	switch {
	case w.roundLost > 0 && delay > target:
		w.cut(float64(w.size)*float64(delay)/float64(steady), latest)
	case room < 0:
		w.size += min(w.room(steady, target), 0) / 2
	case w.limited && !w.sample.worrying():
		growth := min(w.step, w.mostGrowth())
		if w.roundRTT-w.base.least > target/4 {
			growth = min(growth, room/2)
		}
		w.size += growth
		w.step = max(w.nextStep(growth), w.packet/2)
	}
}

func (w *window) mostGrowth() int {
	if w.size >= restartWindow {
		return max(min(w.size, 3*w.roundDelivered*w.packet-w.size), 0) // only so far ahead of what has arrived
	}
	return int(float64(w.size) * min(max(float64(w.base.least)/float64(doublingTime), 1.0/8), 1))
}

func (w *window) lossy() bool { return w.roundLost > w.roundDelivered/lightLoss }

// nextStep speeds growth up, the less so the more it has cost.
func (w *window) nextStep(growth int) int {
	switch {
	case !w.cautious:
		return 2 * growth
	case !w.lossy():
		return growth + growth/4
	default:
		return growth / 2
	}
}

// room returns how many more bytes may be queued, if a round trip takes rtt.
func (w *window) room(rtt, target time.Duration) int {
	share := queueShare * math.Sqrt(min(float64(rateOf(w.size, rtt))/float64(fullShareRate), 1))
	return int(share + float64(w.size)*float64(w.base.least+target-rtt)/float64(rtt))
}

// cut answers congestive loss by giving up part of the bytes that are queued.
func (w *window) cut(queued float64, latest uint64) {
	w.size = max(w.size-int(lossCut*queued), w.floor)
	w.step, w.cautious, w.cutOrder, w.sample = w.packet/2, true, latest, lossCount{}
}

// timeout shrinks the window before a go-back-N repeats all of it. That also
// keeps periodic loss from hitting the same packet every time.
func (w *window) timeout(latest uint64) { w.cut(float64(w.size), latest) }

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

// lowerRTT returns the lower of two samples, where 0 means none.
func lowerRTT(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
