package rc

import (
	"math"
	"time"

	"ipoibd/roce"
)

const (
	codelTarget   = 5 * time.Millisecond
	codelInterval = 100 * time.Millisecond
	// codelBacklog is the most messages that are no queue, however long they
	// wait. At 50 Mbit/s one full message takes 10 ms, and TCP needs a few
	// behind a dropped one to notice without a timeout.
	codelBacklog = 2
)

// codel is Controlled Delay (RFC 8289) for one flow.
type codel struct {
	signalAt roce.Time // when the next signal is due, or 0 while the delay is good
	count    int       // signals, which sets their pace
	lastAt   roce.Time // of the last signal
}

// signal reports whether to mark or drop a message that is leaving the queue
// after waiting so long, with so many of its flow behind it.
func (c *codel) signal(now roce.Time, waited time.Duration, behind int) bool {
	switch {
	case waited < codelTarget || behind <= codelBacklog:
		c.signalAt = 0
		return false
	case c.signalAt == 0:
		c.signalAt = now.Add(codelInterval)
		// If the queue is back soon, start near the pace that cured it.
		if c.count /= 2; now.Sub(c.lastAt) > 16*codelInterval {
			c.count = 0
		}
		return false
	case now < c.signalAt:
		return false
	}
	c.count++
	c.lastAt = now
	// Time in which nothing could leave is not made up for by a run of drops.
	c.signalAt = max(c.signalAt, now.Add(-codelTarget)).Add(time.Duration(float64(codelInterval) / math.Sqrt(float64(c.count))))
	return true
}
