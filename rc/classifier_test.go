package rc

import (
	"math/rand/v2"
	"testing"

	"ipoibd/roce"
)

// meanWindow returns the mean window, in packets, on a path without a queue. As on a busy
// host, each round's acknowledgements come in one batch, and its losses are found after them.
func meanWindow(isLost func() bool) int {
	const packet, rounds = 1000, 1000
	c := newCubic(packet, 4096)
	var rtt rttEstimator
	var now roce.Time
	var sent uint64
	for range rounds {
		packets := c.size() / packet
		c.onSend(now, packets*packet, MaxMessage)
		var losses []uint64
		for range packets {
			sent++
			if isLost() {
				losses = append(losses, sent)
			}
		}
		now = now.Add(ms)
		rtt.sample(now, ms)
		arrived := packets - len(losses)
		c.onAck(now, delivery{packets: arrived, bytes: arrived * packet, order: sent}, sent, &rtt)
		for _, order := range losses {
			c.onLoss(now, order, sent, &rtt)
		}
	}
	return int(sent / rounds)
}

func TestLossesThatAreFoundTogetherAreNoBurst(t *testing.T) {
	for loss, want := range map[float64]int{0.01: 2000, 0.05: 300} {
		rng := rand.New(rand.NewPCG(1, 0))
		packets := meanWindow(func() bool { return rng.Float64() < loss })
		t.Logf("at a loss rate of %v, the mean window is %d packets", loss, packets)
		if packets < want {
			t.Errorf("want %d or more", want)
		}
	}
}

func TestBurstsOfLossKeepTheWindowSmall(t *testing.T) {
	sent := 0
	packets := meanWindow(func() bool {
		sent++
		return sent%1000 < 10
	})
	if packets >= 500 {
		t.Errorf("the mean window is %d packets, want under 500", packets)
	}
}
