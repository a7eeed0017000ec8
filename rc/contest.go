package rc

import (
	"math"

	"ipoibd/roce"
)

const (
	// CUBIC's constants (RFC 9438), for the segments of a rival on plain Ethernet.
	rivalSegment = 1500
	cubicC       = 0.4 * rivalSegment // bytes per second cubed
	renoStep     = 53 * rivalSegment / 100

	// maxContestShare is the most to take from rivals that never overflow the queue.
	maxContestShare = 0.58
	// openingShare is taken at once, since CUBIC would need many seconds for it.
	// A starved connection cannot measure its share, so it has a second try.
	openingShare, openingSurveys = 0.4, 2
	// A window below measurableWindow moves the RTT too little to show its share.
	measurableWindow = 8 << 10
	// contestDoubts is how many surveys in a row must find no rival. One may miss
	// a rival that backs off just then.
	contestDoubts = 2
)

// contest sizes the window while others keep the queue full whatever we do.
// Yielding to their delay would only starve us, so it does as CUBIC does.
type contest struct {
	doubts  int  // surveys left before it ends, or 0 if there is none
	surveys int  // since it began
	limit   int  // the window that would take maxContestShare
	stake   int  // the window that takes openingShare, or 0 once that is reached
	blind   bool // the last survey could not measure the share

	peak  int // the window to come back to, or 0 before the first cut
	from  int // the window after the last cut
	cutAt roce.Time
}

func (c *contest) on() bool { return c.doubts > 0 }

// judge begins, prolongs or ends the contest after a survey of that window.
func (c *contest) judge(crowded bool, share float64, window int) {
	switch {
	case crowded:
		c.doubts = contestDoubts
	case c.on():
		c.doubts--
	}
	if !c.on() {
		*c = contest{}
		return
	}
	c.surveys++
	if c.blind = window < measurableWindow; c.blind {
		c.limit = restartWindow // as far as that, like a TCP that starts
		return
	}
	share = min(max(share, 1.0/16), 1)
	others := float64(window) * (1 - share) / share
	c.limit = int(others * maxContestShare / (1 - maxContestShare))
	if c.surveys <= openingSurveys {
		c.stake = int(others * openingShare / (1 - openingShare))
	}
}

// opening reports whether the window is still on its way to the stake.
func (c *contest) opening(window int) bool {
	if window >= c.stake {
		c.stake = 0
	}
	return c.stake > 0
}

func (c *contest) cut(now roce.Time, window int) {
	c.cutAt, c.stake, c.from = now, 0, int((1-lossCut)*float64(window))
	if window < c.peak { // others are gaining, so aim lower
		window = (window + c.from) / 2
	}
	c.peak = window
}

// settle ends the fast growth of the opening, without a cut.
func (c *contest) settle(now roce.Time, window int) {
	if c.peak == 0 || c.stake > 0 {
		c.cutAt, c.stake, c.peak, c.from = now, 0, window, window
	}
}

// grow returns the window after a round without loss.
func (c *contest) grow(now roce.Time, window int) int {
	if c.peak == 0 || c.opening(window) {
		c.peak = 0
		return window + window/2
	}
	t := now.Sub(c.cutAt).Seconds() - math.Cbrt(float64(c.peak-c.from)/cubicC)
	cubic := min(float64(c.peak)+cubicC*t*t*t, 1.25*float64(window))
	return max(int(cubic), window+renoStep)
}
