package neigh

import (
	"container/list"
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/sched/limit"
	"ipoibd/internal/sched/overload"
	"ipoibd/internal/sched/timer"
	"ipoibd/roce"
)

// state is what is known of a neighbour's address.
//
//	state      traffic for it            an answer  no answer in 3 s
//	overheard  resolved if fresh,        overheard
//	           else resolving
//	resolving  raises its priority       resolved   removed: Unreachable
//	resolved   checking, unless fresh    resolved
//	checking                             resolved   removed: Unreachable
//
// Packets wait while an address is resolving, and flow while it is checking. On an overloaded
// link the requests are further apart, so the 3 s become up to 40 s.
//
// Overheard entries keep ARP rare. With a list of N peers a broadcast is N packets,
// so N hosts that each asked for all the others would send N³.
type state uint8

const (
	overheard state = iota // a host has claimed it, but there has been no traffic for it
	resolving
	resolved
	checking
)

const (
	// Fresh is how long an answer is trusted without a further request.
	Fresh = 30 * time.Second
	// idleLifetime is how long a neighbour stays resolved after the last traffic for it.
	idleLifetime = 10*time.Minute + Fresh

	// A host's first assuredPerHost addresses are always accepted, so that hosts with
	// many addresses cannot shut it out.
	assuredPerHost      = 8
	maxOverheardPerHost = 256
	maxPerHost          = 4096
	maxKnown            = 16384
	// maxResolving bounds the addresses that have no known host. The oldest is removed first.
	maxResolving = 8192
)

type entry struct {
	ip       netip.Addr
	state    state
	host     HostID
	listed   bool      // see listed.go
	answered roce.Time // when host last claimed the address
	used     roce.Time // when there was last traffic for it
	timer    timer.Timer[*entry]

	// rival is another host that claims the address, if any. See rival.go.
	rival        HostID
	rivalClaimed roce.Time

	lookup  lookup        // valid while resolving or checking
	unknown *list.Element // its place in table.unknown, while it has no host
}

func (e *entry) lookingUp() bool { return e.state == resolving || e.state == checking }

// table holds the neighbours.
type table struct {
	events  *eventQueue
	byIP    map[netip.Addr]*entry
	byHost  map[HostID][]*entry
	unknown list.List // the entries with no host, oldest first
	timers  timer.Heap[*entry]

	overload        *overload.Detector
	broadcastBudget limit.Bucket
	broadcastCopies int
}

func (t *table) add(ip netip.Addr) *entry {
	e := &entry{ip: ip}
	e.timer.Value = e
	t.byIP[ip] = e
	return e
}

// resolve handles traffic for ip.
func (t *table) resolve(now roce.Time, ip netip.Addr, staleBefore roce.Time) {
	e := t.byIP[ip]
	if e == nil {
		if t.unknown.Len() >= maxResolving {
			t.remove(t.unknown.Front().Value.(*entry), Forgotten)
		}
		e = t.add(ip)
		e.unknown = t.unknown.PushBack(e)
	}
	e.used = now
	stale := e.answered < staleBefore
	switch {
	case e.state == resolving:
		t.raisePriority(now, e)
	case e.state == checking:
		// The requests that are under way will settle it.
	case e.host != 0 && e.rival == 0 && !stale && now.Sub(e.answered) < Fresh:
		t.setResolved(now, e, e.state == overheard)
	default:
		t.startLookup(now, e, stale)
	}
}

// learn handles a host's claim to ip. The claim is addressed to us if its frame
// concerns one of this host's addresses, so that traffic is likely to follow. It
// reports false if an address that is needed does not fit in the table.
func (t *table) learn(now roce.Time, ip netip.Addr, host HostID, addressedToUs bool) bool {
	e := t.byIP[ip]
	if e != nil && e.host != host && !e.mayMove(now) {
		t.noteRival(now, e, host)
		return true
	}
	needed := addressedToUs || e != nil && e.state != overheard
	moved := e == nil || e.host != host
	if moved && !t.hasRoom(host, needed) {
		return !needed
	}
	if e == nil {
		e = t.add(ip)
	}
	if moved {
		t.detach(e)
		t.attach(e, host)
		e.rival = 0
	}
	e.answered = now
	if addressedToUs {
		e.used = now
	}
	if needed && e.state != resolved {
		t.setResolved(now, e, moved || e.state != checking)
	}
	return true
}

func (t *table) hasRoom(host HostID, needed bool) bool {
	ofHost := len(t.byHost[host])
	known := len(t.byIP) - t.unknown.Len()
	switch {
	case ofHost < assuredPerHost:
		return true
	case needed:
		return ofHost < maxPerHost && known < maxKnown
	default:
		return ofHost < maxOverheardPerHost && known < maxKnown/2
	}
}

func (t *table) setResolved(now roce.Time, e *entry, moved bool) {
	e.state = resolved
	t.scheduleResolved(now, e)
	t.reportFound(e, moved)
}

func (t *table) scheduleResolved(now roce.Time, e *entry) {
	next := timer.About(e.used.Add(idleLifetime))
	if e.rival != 0 {
		next = now.Add(contestedRecheck)
	}
	t.timers.Set(&e.timer, next)
}

func (t *table) reportFound(e *entry, moved bool) {
	t.events.Push(Event{Kind: Found, IP: e.ip, Host: e.host, Answered: e.answered, Moved: moved})
}

func (t *table) attach(e *entry, host HostID) {
	e.host = host
	t.byHost[host] = append(t.byHost[host], e)
}

// detach takes e out of its host's entries, or out of those that have no host.
func (t *table) detach(e *entry) {
	if e.unknown != nil {
		t.unknown.Remove(e.unknown)
		e.unknown = nil
		return
	}
	rest := slices.DeleteFunc(t.byHost[e.host], func(other *entry) bool { return other == e })
	if len(rest) == 0 {
		delete(t.byHost, e.host)
	} else {
		t.byHost[e.host] = rest
	}
}

func (t *table) remove(e *entry, outcome EventKind) {
	t.detach(e)
	t.timers.Set(&e.timer, roce.Never)
	delete(t.byIP, e.ip)
	if e.state != overheard {
		t.events.Push(Event{Kind: outcome, IP: e.ip, Host: e.host})
	}
}

// reassign gives one host's addresses to another, or forgets them if to is zero.
func (t *table) reassign(from, to HostID) {
	entries := t.byHost[from]
	delete(t.byHost, from)
	for _, e := range entries {
		if to == 0 {
			t.remove(e, Forgotten)
			continue
		}
		t.attach(e, to)
		if e.rival == to {
			e.rival = 0
		}
		if e.state == resolved || e.state == checking {
			t.reportFound(e, false)
		}
	}
}

func (t *table) expire(now roce.Time, e *entry) {
	switch {
	case e.lookingUp():
		t.continueLookup(now, e)
	case now.Sub(e.used) >= idleLifetime:
		// The address stays as an overheard one, if there is room.
		t.remove(e, Forgotten)
		t.learn(e.answered, e.ip, e.host, false)
	case e.rival != 0:
		t.recheckContested(now, e)
	default:
		t.scheduleResolved(now, e)
	}
}
