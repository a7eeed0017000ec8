package path

import (
	"time"

	"ipoibd/internal/sched/timer"
	"ipoibd/roce"
)

// confirmInterval is the shortest time from one confirmation to the probe for the next.
const confirmInterval = SilenceLimit - retryPeriod

// reachability tracks whether the peer receives our packets. Packets from the peer
// do not show that, so it is probed regularly however much it sends.
type reachability struct {
	confirmed roce.Time
	expires   roce.Time // when the last confirmation stops counting
	due       roce.Time // when the next confirmation is needed
	probed    roce.Time
}

// confirm records a confirmation. The next is needed after interval, or confirmInterval
// if that is longer.
func (r *reachability) confirm(now roce.Time, interval time.Duration) {
	next := now.Add(max(interval, confirmInterval))
	r.confirmed = now
	r.expires = next.Add(retryPeriod)
	r.due = timer.About(next)
}

// probeBy shortens the interval so that it ends by the given time, but not below confirmInterval.
func (r *reachability) probeBy(at roce.Time) {
	next := max(r.confirmed.Add(confirmInterval), at)
	r.expires = min(r.expires, next.Add(retryPeriod))
	r.due = min(r.due, timer.About(next))
}

// resume is for a path that has become live. It is probed at once, unless there is
// a recent confirmation.
func (r *reachability) resume(now roce.Time) { r.due = max(r.due, now) }

func (r *reachability) probeSoon(now roce.Time, retryWait time.Duration) {
	earliest := max(now, r.probed.Add(retryWait))
	r.due = min(r.due, earliest)
}

// unanswered reports whether a probe has been sent for the confirmation that is due.
func (r *reachability) unanswered() bool { return r.probed >= r.due }

func (r *reachability) nextProbe(retryWait time.Duration) roce.Time {
	switch {
	case !r.unanswered():
		return r.due
	case r.probed.Sub(r.due) < retryPeriod:
		return r.probed.Add(retryWait)
	default:
		return r.probed.Add(KeepaliveInterval)
	}
}
