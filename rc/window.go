package rc

import (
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

	initialWindow    = 80 << 10 // a whole message, with its headers
	minWindowPackets = 4
	// idleRestart is the silence after which the window is no longer trusted.
	idleRestart = time.Second

	// Loss above one packet in heavyLoss is congestion whatever the delay says,
	// for a queue can be too shallow to show as delay. It is judged over
	// lossSample packets, enough that 5 % never looks like it.
	heavyLoss  = 8
	lossSample = 256
	lossCut    = 0.3

	// pacedRTT is the round trip from which a window is too long for one burst.
	pacedRTT = 2 * time.Millisecond
)

// window is the congestion window. Once per round trip it estimates from the
// delay how many of its bytes are queued, and moves halfway to what is allowed,
// like FAST TCP. Loss alone changes nothing, unless it is heavy.
type window struct {
	size, floor, ceiling int
	packet               int // the size of a full one
	step                 int // the most that the next round may add
	usedAt               roce.Time

	// A round ends when a packet that was sent during it arrives.
	roundStart        uint64        // order of the last transmission before it
	roundRTT, lastRTT time.Duration // the least of this round and of the one before
	limited           bool          // the window has held data back in this round
	roundLost         bool

	cutOrder        uint64 // losses up to here have been answered
	sampled, missed int

	base baseRTT
}

func newWindow(now roce.Time, packet, span int) window {
	w := window{packet: packet, ceiling: span * packet, usedAt: now}
	w.floor = min(minWindowPackets*packet, w.ceiling)
	w.size = min(initialWindow, w.ceiling)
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
	if now.Sub(w.usedAt) >= idleRestart && w.size > initialWindow {
		w.size, w.step = initialWindow, initialWindow
	}
	w.usedAt = now
}

// lose notes the loss of a transmission.
func (w *window) lose(order uint64) {
	if order > w.cutOrder {
		w.roundLost = true
		w.sampled++
		w.missed++
	}
}

// delivered notes arrivals up to transmission order, when latest is the last
// one made. An rtt of 0 is no sample.
func (w *window) delivered(now roce.Time, packets int, order, latest uint64, rtt time.Duration) {
	if order > w.cutOrder {
		w.sampled += packets
	}
	if rtt > 0 {
		w.roundRTT = lowerRTT(w.roundRTT, rtt)
		w.base.sample(rtt)
	}
	if order <= w.roundStart {
		return
	}
	if w.missed > max(w.sampled, lossSample)/heavyLoss {
		w.cut(float64(w.size), latest)
	} else if w.roundRTT > 0 {
		w.adjust(now, latest)
	}
	if w.sampled >= lossSample {
		w.sampled, w.missed = 0, 0
	}
	w.size = min(max(w.size, w.floor), w.ceiling)
	w.roundStart, w.lastRTT, w.roundRTT = latest, w.roundRTT, 0
	w.limited, w.roundLost = false, false
}

func (w *window) adjust(now roce.Time, latest uint64) {
	target := max(minTargetDelay, w.base.least/8)
	if w.base.endRound(now, w.roundRTT, target, w.size) {
		return
	}
	// One late round is a host that did not run, so it takes two to shrink.
	steady := lowerRTT(w.roundRTT, w.lastRTT)
	delay := max(steady-w.base.least, 0)
	room := w.room(w.roundRTT, target)
	switch {
	case w.roundLost && delay > target:
		w.cut(float64(w.size)*float64(delay)/float64(steady), latest)
	case room < 0:
		w.size += min(w.room(steady, target), 0) / 2
	case w.limited:
		growth := min(w.step, w.size)
		if w.roundRTT-w.base.least > target/4 {
			growth = min(growth, room/2)
		}
		w.size += growth
		w.step = max(2*growth, w.packet)
	}
}

// room returns how many more bytes may be queued, if a round trip takes rtt.
func (w *window) room(rtt, target time.Duration) int {
	return queueShare + int(float64(w.size)*float64(w.base.least+target-rtt)/float64(rtt))
}

// cut answers congestive loss by giving up part of the bytes that are queued.
func (w *window) cut(queued float64, latest uint64) {
	w.size -= int(lossCut * queued)
	w.step, w.cutOrder, w.sampled, w.missed = w.packet, latest, 0, 0
}

// lowerRTT returns the lower of two samples, where 0 means none.
func lowerRTT(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
