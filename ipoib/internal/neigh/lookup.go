package neigh

import (
	"time"

	"ipoibd/internal/sched/limit"
	"ipoibd/roce"
)

// requestWaits are the pauses after each request. They are short at first, to hide
// a lost request, and add up to the three seconds that Linux waits.
var requestWaits = [...]time.Duration{
	100 * time.Millisecond, 200 * time.Millisecond, 300 * time.Millisecond, 400 * time.Millisecond,
	500 * time.Millisecond, 500 * time.Millisecond, 500 * time.Millisecond, 500 * time.Millisecond,
}

// unicastRequests is how many requests go only to the host that last had the
// address, when nothing suggests that it has gone. A busy host is slow to answer,
// and a broadcast would make every host busier.
const unicastRequests = 5

// A broadcast request costs one token for each copy. A lookup of priority n may use
// n times requestBurst tokens, and its priority rises whenever there is more traffic
// for its address. A scan gives up on an address sooner than a real client does, so
// a scan runs out of tokens first.
const (
	requestsPerSecond = 2000
	requestBurst      = 2000
	maxPriority       = 4
)

// lookup is the progress of the requests for one address.
type lookup struct {
	started   roce.Time
	tries     int
	unicasts  int // how many of the first tries go only to the entry's host
	priority  int
	broadcast bool // the budget has allowed at least one broadcast
}

// startLookup sends the first request. Stale says that there is reason to think
// that the entry's host has lost the address.
func (t *table) startLookup(now roce.Time, e *entry, stale bool) {
	if e.state == resolved {
		e.state = checking
	} else {
		e.state = resolving
	}
	switch {
	case e.host == 0:
		e.lookup = lookup{started: now, priority: 1}
	case stale || e.rival != 0:
		// The address may have moved, or the host's QPN may have changed (RFC 4391, section 9.4).
		e.lookup = lookup{started: now, priority: 2, unicasts: 1}
	default:
		e.lookup = lookup{started: now, priority: 2, unicasts: unicastRequests}
	}
	t.continueLookup(now, e)
}

// raisePriority handles more traffic for an address that is being resolved.
func (t *table) raisePriority(now roce.Time, e *entry) {
	e.lookup.priority = min(e.lookup.priority+1, maxPriority)
	if e.host == 0 && !e.lookup.broadcast {
		e.lookup.tries = 0
		t.continueLookup(now, e)
	}
}

// continueLookup sends the next request, or gives up after the last.
func (t *table) continueLookup(now roce.Time, e *entry) {
	switch {
	case e.rival != 0 && !e.mayMove(now):
		t.verifyHolder(now, e)
	case e.lookup.tries < len(requestWaits):
		t.sendRequest(now, e)
		t.timers.Set(&e.timer, now.Add(max(requestWaits[e.lookup.tries], t.overload.Wait(now))))
		e.lookup.tries++
	case e.lookup.broadcast || e.host != 0:
		t.remove(e, Unreachable)
	default:
		t.remove(e, Forgotten) // no request was ever sent, so nothing is known
	}
}

func (t *table) sendRequest(now roce.Time, e *entry) {
	l := &e.lookup
	if e.listed {
		t.events.Push(Event{Kind: Solicit, IP: e.ip, Host: e.host, Retry: l.tries > 0})
		return
	}
	broadcast := false
	if l.tries >= l.unicasts {
		rate := limit.Rate{PerSecond: requestsPerSecond, Burst: l.priority * requestBurst}
		broadcast = t.broadcastBudget.Take(now, rate, t.broadcastCost(now))
	}
	if broadcast {
		l.broadcast = true
		t.events.Push(Event{Kind: SendRequest, IP: e.ip})
	} else if e.host != 0 {
		t.events.Push(Event{Kind: SendRequest, IP: e.ip, Host: e.host})
	}
	if e.rival != 0 {
		t.events.Push(Event{Kind: SendRequest, IP: e.ip, Host: e.rival})
	}
}

// broadcastCost returns how many tokens a broadcast request takes. On an overloaded link
// that is enough to allow only one for each wait, because every host has to read it.
func (t *table) broadcastCost(now roce.Time) int {
	tokensPerWait := int(t.overload.Wait(now).Seconds() * requestsPerSecond)
	return max(t.broadcastCopies, tokensPerWait, 1)
}
