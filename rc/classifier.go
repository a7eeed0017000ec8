package rc

// lossCause is the likely reason for a lost packet.
type lossCause int

const (
	// randomLoss would happen at any sending rate.
	randomLoss lossCause = iota
	// queueLoss happened while the path had a queue, which has probably overflowed.
	queueLoss
	// heavyLoss is more than random loss explains. It reveals a policer, or a
	// queue that is too short to show as delay.
	heavyLoss
	// severeLoss is heavy loss of a large part of all that was sent.
	severeLoss
)

const (
	// The expected loss rate is twice the background rate, plus toleratedLoss. Loss is heavy once the
	// lost packets exceed that expectation by one burst. A burst is an eighth of the window, between
	// minBurst and maxBurst packets.
	toleratedLoss      = 0.01
	minBurst, maxBurst = 2, 8
	// Heavy loss is severe if it has hit over severeFraction of the packets.
	severeFraction = 0.25
	// The background rate is a moving average over backgroundPackets. A rate above
	// maxBackground is never treated as random.
	backgroundPackets = 256
	maxBackground     = 0.06
)

// lossClassifier tells congestion from random loss. As in TCP Veno, a loss is
// congestion if the path has a queue. It is also congestion if the loss rate is
// well above the background rate, which a CUSUM test decides.
//
// The background rate is measured only while the sender has backed off. Loss that
// stops when the sender slows down was caused by the sender, and is not random.
//
// The test counts packets in the order of their transmission. Acknowledgements come
// in batches, so in the order of their arrival all losses would seem to be bursts.
type lossClassifier struct {
	background  float64 // the fraction of packets that are lost at random
	excess      float64 // the CUSUM statistic, in packets
	first, last uint64  // the first and the latest lost transmission since excess was zero
}

// onDelivered counts packets that have arrived.
func (l *lossClassifier) onDelivered(packets int, backedOff bool) {
	if backedOff {
		l.background /= 1 + float64(packets)/backgroundPackets
	}
}

// onLoss counts a lost transmission, and returns its likely cause. The window is in packets.
func (l *lossClassifier) onLoss(order uint64, window float64, queue, backedOff bool) lossCause {
	if backedOff {
		l.background = min(l.background+1.0/backgroundPackets, maxBackground)
	}
	if order > l.last {
		expected := float64(order-l.last) * (2*l.background + toleratedLoss)
		l.excess = max(l.excess-expected, 0)
		l.last = order
	}
	if l.excess == 0 {
		l.first = l.last
	}
	l.excess++
	heavy := l.excess > min(max(window/8, minBurst), maxBurst)
	switch {
	case heavy && l.excess > severeFraction*float64(l.last-l.first):
		// The sender may not have backed off enough, so what it measured is suspect.
		l.background /= 2
		l.excess = 0
		return severeLoss
	case heavy:
		l.excess = 0
		return heavyLoss
	case queue:
		return queueLoss
	default:
		return randomLoss
	}
}
