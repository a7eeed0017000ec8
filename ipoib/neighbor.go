package ipoib

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/roce"
)

// A neighbour is an overlay address, and the peer that has it.
//
//	state      peer  asking  a packet for it    an answer  no answer in time
//	resolving  nil   yes     is held            resolved   removed; ICMP unreachable
//	resolved   set   no      is sent; if the    resolved   -
//	                         answer is old or
//	                         in doubt: checking
//	checking   set   yes     is sent            resolved   removed
type neighbor struct {
	ip       netip.Addr
	peer     *peer
	answered roce.Time
	// recheck is when a packet for it must next go by the control plane.
	recheck roce.Time
	held    holdQueue

	asked   int // questions sent; 0 unless asking
	nextAsk roce.Time
}

const (
	maxNeighbors        = 16384
	maxNeighborsPerPeer = 4096
	maxAsking           = 2048

	neighborFresh  = 30 * time.Second
	neighborUnused = 10 * time.Minute
)

// askWaits are the pauses after each question: quick at first, to hide a lost
// one, and three seconds in all, like Linux.
var askWaits = [...]time.Duration{
	100 * time.Millisecond, 200 * time.Millisecond, 300 * time.Millisecond, 400 * time.Millisecond,
	500 * time.Millisecond, 500 * time.Millisecond, 500 * time.Millisecond, 500 * time.Millisecond,
}

type neighborTable struct {
	byIP      map[netip.Addr]*neighbor
	asking    []*neighbor
	nextSweep roce.Time
}

// sendVia sends a message to the neighbour hop, resolving it if need be.
func (l *link) sendVia(now roce.Time, hop netip.Addr, m outbound) {
	t := &l.neighbors
	n := t.byIP[hop]
	if n == nil {
		if len(t.byIP) >= maxNeighbors || len(t.asking) >= maxAsking {
			l.drop(dropUnresolved)
			return
		}
		n = &neighbor{ip: hop}
		t.byIP[hop] = n
	}
	if n.asked == 0 && (n.peer == nil || now >= n.recheck || n.answered < n.peer.doubted) {
		n.recheck = now.Add(neighborFresh)
		if len(t.asking) < maxAsking {
			t.asking = append(t.asking, n)
			l.ask(now, n)
		}
	}
	if n.peer == nil {
		l.hold(now, &n.held, m)
		return
	}
	n.peer.send(now, m)
}

// ask sends the next question about n. Only the first goes to its peer alone:
// the address may have moved, or the peer's QPN changed (RFC 4391, section 9.4).
func (l *link) ask(now roce.Time, n *neighbor) {
	if n.peer != nil && n.asked == 0 {
		n.peer.solicit(n.ip, 0)
	} else {
		l.solicitAll(n.ip)
	}
	n.nextAsk = now.Add(askWaits[n.asked])
	n.asked++
	l.wake(n.nextAsk)
}

// learn notes that p has ip. Only a packet that concerns us adds an entry; any
// other just corrects one (RFC 826).
func (p *peer) learn(now roce.Time, ip netip.Addr, concernsUs bool) {
	if ip.IsUnspecified() || ip.IsMulticast() || p.claim(now, ip) {
		return
	}
	p.noteOverlay(ip)
	l, t := p.link, &p.link.neighbors
	n := t.byIP[ip]
	if n == nil && !concernsUs {
		return
	}
	if n == nil && len(t.byIP) >= maxNeighbors || (n == nil || n.peer != p) && p.neighbors >= maxNeighborsPerPeer {
		l.drop(dropTableFull)
		return
	}
	if n == nil {
		n = &neighbor{ip: ip}
		t.byIP[ip] = n
	}
	if n.peer != nil {
		n.peer.neighbors--
	}
	p.neighbors++
	n.peer, n.answered, n.recheck = p, now, now.Add(neighborFresh)
	t.stopAsking(n)
	l.release(&n.held, func(m outbound) { p.send(now, m) })
}

func (t *neighborTable) stopAsking(n *neighbor) {
	if n.asked > 0 {
		n.asked = 0
		t.asking = slices.DeleteFunc(t.asking, func(o *neighbor) bool { return o == n })
	}
}

// remove takes out a neighbour that holds no packets.
func (t *neighborTable) remove(n *neighbor) {
	t.stopAsking(n)
	if n.peer != nil {
		n.peer.neighbors--
	}
	delete(t.byIP, n.ip)
}

func (l *link) advanceNeighbors(now roce.Time) {
	t := &l.neighbors
	for _, n := range slices.Clone(t.asking) {
		switch {
		case now < n.nextAsk:
			l.wake(n.nextAsk)
		case n.asked < len(askWaits):
			l.ask(now, n)
		default:
			l.release(&n.held, func(m outbound) { l.unreachable(now, m) })
			t.remove(n)
		}
	}
	if now < t.nextSweep {
		return
	}
	t.nextSweep = now.Add(time.Minute)
	for _, n := range t.byIP {
		if n.asked == 0 && now.Sub(n.recheck) >= neighborUnused {
			t.remove(n)
		}
	}
}
