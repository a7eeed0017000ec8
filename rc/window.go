package rc

import (
	"math"
	"time"

	"ipoibd/roce"
)

const (
	// A connection may keep queued in the network what it sends in the target
	// delay, and queueShare more. The first part rides out the jitter of hosts
	// at any speed. The second makes connections converge on equal rates.
	minTargetDelay = time.Millisecond
	queueShare     = 16 << 10
	// Below fullShareRate that share would take long to send, so it shrinks with
	// the root of the rate, down to that of leastShareRate.
	fullShareRate, leastShareRate = 50 * Mbit, 3 * Mbit / 2

	// Every message waits while a loss is repaired, so a start must not overflow
	// a slow link. Where rounds are short, small steps cost little: the window
	// takes doublingTime to double, or grows by an eighth in each round. Where
	// they are long, it starts from what initialRate sends in one.
	initialWindow    = 6 << 10
	initialRate      = 2 * Mbit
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
// The [surveyor] tells it which delay is not its own, and a [contest] takes over
// while others keep the queue full.
type window struct {
	size, floor, ceiling int
	packet               int       // the size of a full one
	step                 int       // the most that the next round may add
	cautious             bool      // congestion has cost packets, so steps lengthen slowly
	excusedUntil         roce.Time // the window is growing so fast that a backlog will soon have left
	usedAt               roce.Time
	limitedAt            roce.Time // when it last held data back

	// A round ends when a packet that was sent during it arrives.
	roundStart                                uint64        // order of the last transmission before it
	roundRTT                                  time.Duration // its least sample
	roundDelivered, roundLost, roundClustered int           // packets

	lastRound int // bytes that the last round delivered

	cutOrder  uint64 // losses up to here have been answered
	lostOrder uint64 // of the last loss
	sample    lossCount

	recent   recentRTT
	queue    queueDepth
	delivery deliveryMeter
	path     surveyor
}

type lossCount struct{ packets, lost, clustered int }

func (c lossCount) congested() bool {
	n := max(c.packets, lossSample)
	return c.lost > n/heavyLoss || c.clustered > n/clusteredLoss
}

// worrying reports whether the sample so far looks like one that ends congested.
func (c lossCount) worrying() bool { return c.lost > 2+c.packets/(2*heavyLoss) }

func newWindow(now roce.Time, packet, span int, clock Clock) window {
	w := window{packet: packet, ceiling: span * packet, usedAt: now, path: surveyor{clock: clock}}
	w.floor = min(minWindowPackets*packet, w.ceiling)
	w.size = min(max(initialWindow, w.floor), w.ceiling)
	w.step = w.size
	return w
}

// paceRate returns a survey's rate, or that which spreads the window over most of a
// round trip, or 0 if the path is too short to need that.
func (w *window) paceRate(now roce.Time) Rate {
	if rate := w.path.survey.rate(now); rate > 0 || w.path.base.least < pacedRTT {
		return rate
	}
	if w.cautious {
		return rateOf(w.size*9/8, w.path.base.rtt())
	}
	return rateOf(w.size*3/2, w.path.base.rtt())
}

// wake notes that there is data to send.
func (w *window) wake(now roce.Time, smoothed time.Duration) {
	if now.Sub(w.usedAt) >= idleRestart && w.size > restartWindow {
		w.size, w.step, w.cautious = restartWindow, restartWindow, false
	}
	w.usedAt = now
	if w.path.due(now) && smoothed > 0 {
		w.path.tick(now, w.load(now, smoothed))
	}
}

func (w *window) load(now roce.Time, smoothed time.Duration) load {
	return load{
		rtt: smoothed, packet: w.packet,
		bytes:    max(min(w.size, int(w.delivery.rate().bytesIn(smoothed))), w.floor),
		pressing: w.limitedAt != 0 && now.Sub(w.limitedAt) < steadyTime+4*smoothed,
	}
}

// limited reports whether the window has held data back in this round.
func (w *window) limited() bool { return w.limitedAt != 0 && w.limitedAt >= w.delivery.at }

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
		w.roundClustered++
	}
	w.lostOrder = order
}

// delivered notes arrivals up to transmission order, when latest is the last
// one made. An rtt of 0 is no sample.
func (w *window) delivered(now roce.Time, packets int, order, latest uint64, rtt, smoothed time.Duration) {
	w.roundDelivered += packets
	if order > w.cutOrder {
		w.sample.packets += packets
	}
	if rtt > 0 {
		w.sampleRTT(now, rtt)
	}
	if order <= w.roundStart {
		return
	}
	if w.roundRTT > 0 && !w.path.survey.running() {
		w.path.endRound(now, w.roundRTT, w.load(now, smoothed))
	}
	w.queue.add(smoothed - w.path.base.least)
	if w.sample.congested() {
		w.overflowed(now, latest)
	} else if w.roundRTT > 0 && !w.path.survey.running() {
		w.adjust(now, latest, smoothed)
	}
	if w.sample.packets >= lossSample {
		w.sample = lossCount{}
	}
	w.size = min(max(w.size, w.floor), w.ceiling)
	w.roundStart, w.roundRTT, w.lastRound = latest, 0, w.roundDelivered*w.packet
	w.delivery.add(now, w.lastRound, 2*smoothed)
	w.roundDelivered, w.roundLost, w.roundClustered = 0, 0, 0
}

func (w *window) sampleRTT(now roce.Time, rtt time.Duration) {
	if w.path.base.least == 0 {
		w.size = max(w.size, min(int(initialRate.bytesIn(rtt)), restartWindow, w.ceiling))
		w.step = w.size
	}
	w.roundRTT = lowerRTT(w.roundRTT, rtt)
	if w.path.sample(now, rtt, w.size) {
		w.roundRTT, w.recent, w.excusedUntil = rtt, recentRTT{}, now.Add(2*rtt)
	}
}

// adjust sizes the window after a round.
func (w *window) adjust(now roce.Time, latest uint64, smoothed time.Duration) {
	base, contest := &w.path.base, &w.path.contest
	steady, target := w.recent.add(now, w.roundRTT), w.queue.bound(now, base.target())
	if base.least >= jitterPeriod { // no pause of a host delays all of such a round
		steady = w.roundRTT
	}
	// An overflow loses packets side by side, and has some queue before it.
	overflow := w.roundClustered >= 2 && 2*w.roundClustered >= w.roundLost && steady-base.least > minTargetDelay/2
	if overflow {
		w.queue.overflow(now)
	}
	contested := contest.on() && (w.roundRTT > base.rtt() || overflow)
	room := w.room(w.roundRTT, target)
	switch {
	case contested && w.roundLost > 0 && !contest.opening(w.size):
		w.cut(now, float64(w.size), latest)
	case contested:
		if w.roundRTT > 2*base.rtt() { // half of what is in flight is ours
			contest.settle(now, w.size)
		}
		if next := min(contest.grow(now, w.size), w.size+w.mostGrowth(), max(contest.limit, w.size+room/2)); w.limited() || next < w.size {
			w.size = next
		}
	case overflow || w.roundLost > 0 && steady-base.rtt() > target:
		allowed := w.size + w.room(steady, target)/2
		w.cut(now, float64(w.size)*float64(steady-base.least)/float64(steady), latest)
		w.size = min(w.size, allowed)
	case room < 0:
		w.size += min(w.room(steady, target), 0) / 2
	case !w.limited() || w.sample.worrying():
	case max(w.roundRTT, smoothed)-base.rtt() > target/4:
		w.grow(now, room/2)
	default:
		w.grow(now, w.size)
	}
}

func (w *window) grow(now roce.Time, most int) {
	growth := min(most, w.step, w.mostGrowth())
	if w.size += growth; growth > w.size/4 {
		w.excusedUntil = now.Add(3 * w.roundRTT)
	}
	if growth > 0 {
		w.step = max(w.nextStep(growth), w.packet/2)
	}
}

func (w *window) mostGrowth() int {
	if w.size >= restartWindow { // It runs ahead of what has arrived, but only so far.
		return max(min(w.size, 3*w.roundDelivered*w.packet-w.size), 0)
	}
	return int(float64(w.size) * min(max(float64(w.path.base.least)/float64(doublingTime), 1.0/8), 1))
}

// excused reports whether a backlog is the window's doing, and will soon be gone.
func (w *window) excused(now roce.Time) bool { return now < w.excusedUntil || w.path.survey.running() }

func (w *window) lossy() bool { return w.roundLost > w.roundDelivered/lightLoss }

// nextStep speeds growth up, the less so the more it has cost.
func (w *window) nextStep(growth int) int {
	switch {
	case !w.cautious:
		return 2 * growth
	case !w.lossy():
		return min(growth+growth/4, max(w.size/16, 2*w.packet))
	default:
		return growth / 2
	}
}

// room returns how many more bytes may be queued, if a round trip takes rtt.
func (w *window) room(rtt, target time.Duration) int {
	rate := min(max(rateOf(w.size, rtt), leastShareRate), fullShareRate)
	share := queueShare * math.Sqrt(float64(rate)/float64(fullShareRate))
	return int(share + float64(w.size)*float64(w.path.base.rtt()+target-rtt)/float64(rtt))
}

// cut answers congestive loss by giving up part of the bytes that are queued.
func (w *window) cut(now roce.Time, queued float64, latest uint64) {
	if w.path.contest.on() {
		w.path.contest.cut(now, w.size)
	}
	w.size = max(w.size-int(lossCut*queued), w.floor)
	w.step, w.cautious, w.cutOrder, w.sample = max(w.packet/2, w.size/64), true, latest, lossCount{}
}

// overflowed answers heavy loss. What the path has just delivered without a queue
// is not to blame, and would take a long path seconds to win back.
func (w *window) overflowed(now roce.Time, latest uint64) {
	w.queue.overflow(now)
	pipe := min(int(w.delivery.rate().bytesIn(w.path.base.least)), w.size*7/8)
	if w.cut(now, float64(w.size), latest); !w.path.contest.on() && w.path.base.least >= pacedRTT {
		w.size = max(w.size, pipe)
	}
}

// timeout shrinks the window before a go-back-N repeats all of it. That also
// keeps periodic loss from hitting the same packet every time.
func (w *window) timeout(now roce.Time, latest uint64) { w.cut(now, float64(w.size), latest) }
