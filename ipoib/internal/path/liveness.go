package path

import (
	"time"

	"ipoibd/internal/sched/timer"
	"ipoibd/roce"
)

// State says whether packets come from the peer of a path. A better state is greater.
//
//	state    silent for   is probed
//	Live     under 7.5 s  after 5 s of silence, then every second
//	Fading   under 15 s   every 5 s
//	Down     longer       every 5 s
//
// In a large cluster an idle path waits longer than 5 s for its first probe. It then fades
// 2.5 s after that probe, and is down no sooner than 7 s after it. See [Census].
// A peer that is slow to answer is probed less often than every second. The times at which
// its path fades and goes down stay the same.
//
// The status shows a fading path as up. But its peer has probably gone, and the kernel
// will soon queue whatever is sent there, so its packets already use the silent socket.
type State uint8

// The states of a path.
const (
	Down State = iota
	Fading
	Live
)

func (s State) String() string { return [...]string{"down", "fading", "live"}[s] }

const (
	// KeepaliveInterval is the shortest silence after which a path is probed.
	KeepaliveInterval = 5 * time.Second
	retryInterval     = time.Second
	// fadeAfter is counted from when the first probe is due.
	fadeAfter = 2500 * time.Millisecond
	// retryPeriod leaves time for seven probes before a path is given up.
	retryPeriod = 7 * time.Second
	// SilenceLimit is the least time that a path stays up without being heard.
	SilenceLimit = 15 * time.Second
)

// liveness tracks how long the peer has been silent.
type liveness struct {
	state     State
	everHeard bool
	heard     roce.Time
	probed    roce.Time // when silence last prompted a probe
	// interval is how long the present silence may last before the next probe.
	interval time.Duration
}

// probeBy shortens the interval so that it ends by the given time, but not below KeepaliveInterval.
func (l *liveness) probeBy(at roce.Time) {
	if l.state == Down {
		l.interval = KeepaliveInterval
		return
	}
	l.interval = min(l.interval, max(KeepaliveInterval, at.Sub(l.heard)))
}

func (l *liveness) fadesAt() roce.Time { return l.heard.Add(l.interval + fadeAfter) }

func (l *liveness) downAt() roce.Time { return l.heard.Add(max(l.interval+retryPeriod, SilenceLimit)) }

// isNewer reports whether a packet at this time adds to what is known.
func (l *liveness) isNewer(at roce.Time) bool {
	return at > l.heard || at == l.heard && !l.everHeard
}

func (l *liveness) stateAt(now roce.Time) State {
	switch {
	case l.state == Down || now >= l.downAt():
		return Down
	case now >= l.fadesAt():
		return Fading
	default:
		return Live
	}
}

// unanswered reports whether nothing has been heard since the last probe.
func (l *liveness) unanswered() bool { return l.probed > l.heard }

func (l *liveness) nextProbe(retryWait time.Duration) roce.Time {
	last := max(l.heard, l.probed)
	switch {
	case l.state == Live && l.unanswered():
		return last.Add(retryWait)
	case l.state == Fading:
		return last.Add(KeepaliveInterval)
	default:
		return last.Add(l.interval)
	}
}

func (l *liveness) deadline(retryWait time.Duration) roce.Time {
	next := l.nextProbe(retryWait)
	switch l.state {
	case Live:
		next = min(next, l.fadesAt())
	case Fading:
		next = min(next, l.downAt())
	case Down:
	}
	return timer.About(next)
}
