package cm

import (
	"container/heap"

	"ipoibd/internal/limit"
	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// peer is everything held for one remote port.
type peer struct {
	id      Peer
	conns   []*conn   // oldest first
	waiting []remnant // likewise
	maxMTU  roce.PathMTU
	limit   limit.Bucket
	// steer goes into the QPN of lane 0, and counts up from there.
	steer int
	dialling
	history

	deadline roce.Time
	place    int // in the schedule
}

// history is what is known of a peer until Forget.
type history struct {
	// known is set once the peer has been dialled or has confirmed a
	// connection. Any other is dropped when nothing is left to wait for.
	known bool
	qpn   roce.QPN
	// linux says to dial Linux's service ID first.
	linux bool
	// confirmed is who established the latest connection.
	confirmed                   incarnation
	crossingsWon, crossingsLost uint64
	lastError                   error
}

// incarnation tells one run of a peer from the next, as far as that shows.
type incarnation struct {
	qpn      roce.QPN
	extended bool
	instance uint32
}

func (p *peer) setQPN(qpn roce.QPN) {
	if p.qpn != 0 && p.qpn != qpn {
		p.linux, p.dialling = false, dialling{wanted: p.wanted}
	}
	p.qpn = qpn
}

func (p *peer) prefix() mad.Prefix {
	if p.linux {
		return mad.PrefixLinux
	}
	return mad.PrefixRFC
}

// find returns the oldest connection that matches, or nil.
func (p *peer) find(match func(*conn) bool) *conn {
	for _, c := range p.conns {
		if match(c) {
			return c
		}
	}
	return nil
}

func (p *peer) count(match func(*conn) bool) (n int) {
	for _, c := range p.conns {
		if match(c) {
			n++
		}
	}
	return n
}

// peerFor finds or adds a peer. It returns nil if the table is full.
func (e *Engine) peerFor(id Peer) *peer {
	p := e.peers[id]
	if p == nil && len(e.peers) < maxPeers {
		p = &peer{id: id, steer: e.nextSteer, deadline: roce.Never}
		e.nextSteer = (e.nextSteer + 1) % max(e.config.Workers, 1)
		e.peers[id] = p
		heap.Push(&e.schedule, p)
	}
	return p
}

// settle ends every operation on a peer: it does what has become due, and
// works out when to look again.
func (e *Engine) settle(now roce.Time, p *peer) {
	e.expire(now, p)
	p.deadline = e.fill(now, p)
	for _, c := range p.conns {
		p.deadline = min(p.deadline, c.deadline)
	}
	if len(p.waiting) > 0 {
		p.deadline = min(p.deadline, p.waiting[0].until)
	}
	if !p.known && len(p.conns) == 0 && len(p.waiting) == 0 {
		if p.limit.FullAt() <= now {
			delete(e.peers, p.id)
			heap.Remove(&e.schedule, p.place)
			return
		}
		p.deadline = p.limit.FullAt()
	}
	heap.Fix(&e.schedule, p.place)
}

// schedule is a heap of all peers by deadline.
type schedule []*peer

func (s schedule) Len() int           { return len(s) }
func (s schedule) Less(i, j int) bool { return s[i].deadline < s[j].deadline }

func (s schedule) Swap(i, j int) {
	s[i], s[j] = s[j], s[i]
	s[i].place, s[j].place = i, j
}

func (s *schedule) Push(x any) {
	p := x.(*peer)
	p.place = len(*s)
	*s = append(*s, p)
}

func (s *schedule) Pop() any {
	last := len(*s) - 1
	p := (*s)[last]
	(*s)[last] = nil
	*s = (*s)[:last]
	return p
}
