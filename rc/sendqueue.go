package rc

import (
	"math"

	"ipoibd/roce"
)

const (
	// maxQueued bounds the memory of a send queue. The bound is lower when the
	// pool runs short, so that stalled connections cannot starve the others.
	maxQueued = 4 << 20
	minQueued = 2 * MaxMessage

	// Flows are told apart by flowBits of their hash, and found in chains.
	flowBits   = 10
	flowChains = 32
	// keptFlows is how many flow records an idle queue keeps.
	keptFlows = 8

	// flowQuantum is a flow's turn. A flow that sends less between two rounds is sparse.
	flowQuantum = 8 << 10
	// sparseBacklog is the memory up to which a flow is not to blame for its delay.
	// It has only waited for another flow's long message, or for the path.
	sparseBacklog = 2 * flowQuantum
)

// flow is the backlog of one flow. It exists only while it is on a flowList.
type flow struct {
	messages messageList
	len      int
	memory   int
	deficit  int
	codel    codel
	key      uint32
	chain    *flow // next with the same key%flowChains, or next spare
	next     *flow // on its flowList
}

type flowList struct{ head, tail *flow }

func (l *flowList) push(f *flow) {
	if f.next = nil; l.head == nil {
		l.head = f
	} else {
		l.tail.next = f
	}
	l.tail = f
}

// sendQueue holds the messages that have no PSNs yet. It is FQ-CoDel (RFC 8290):
// flows take turns, a flow that has just become active goes first, and each
// flow's delay is controlled on its own.
type sendQueue struct {
	pool     *Pool
	counters *Counters
	mark     func([]byte) bool

	lenient bool // delay says nothing of the flows just now

	len    int
	bytes  int
	memory int // by capacity

	fresh, old flowList
	chains     [flowChains]*flow
	spare      *flow
	flows      int // records, in use or spare
}

func (s *sendQueue) push(now roce.Time, m *Message) {
	f := s.flowOf(m.Flow)
	m.queued = now
	f.messages.push(m)
	f.len++
	f.memory += cap(m.Data)
	s.len++
	s.bytes += len(m.Data)
	s.memory += cap(m.Data)
	if limit := min(max(s.pool.available()/4, minQueued), maxQueued); s.memory > limit {
		s.shed(limit)
	}
}

func flowKey(hash uint32) uint32 { return hash * 0x9e3779b1 >> (32 - flowBits) }

// flowOf finds a flow, or makes it active.
func (s *sendQueue) flowOf(hash uint32) *flow {
	key := flowKey(hash)
	chain := &s.chains[key%flowChains]
	for f := *chain; f != nil; f = f.chain {
		if f.key == key {
			return f
		}
	}
	f := s.spare
	if f == nil {
		f = new(flow)
		s.flows++
	}
	s.spare = f.chain
	*f = flow{key: key, deficit: flowQuantum, chain: *chain}
	*chain = f
	s.fresh.push(f)
	return f
}

// retire makes a spare of f, which is empty and on no list.
func (s *sendQueue) retire(f *flow) {
	link := &s.chains[f.key%flowChains]
	for *link != f {
		link = &(*link).chain
	}
	*link, f.chain, s.spare = f.chain, s.spare, f
}

// shed drops the oldest messages of the largest flows until limit is kept.
func (s *sendQueue) shed(limit int) {
	for s.memory > limit {
		var largest *flow
		for _, f := range [...]*flow{s.fresh.head, s.old.head} {
			for ; f != nil; f = f.next {
				if largest == nil || f.memory > largest.memory {
					largest = f
				}
			}
		}
		// Dropping a message's worth at once spares small packets a search each.
		for goal := max(largest.memory-MaxMessage, largest.memory/2); largest.memory > goal; {
			s.counters.DroppedQueueFull++
			s.pool.Put(s.take(largest))
		}
	}
}

func (s *sendQueue) take(f *flow) *Message {
	m := f.messages.pop()
	f.len--
	f.memory -= cap(m.Data)
	s.len--
	s.bytes -= len(m.Data)
	s.memory -= cap(m.Data)
	return m
}

// pop returns the next message to send. The queue must not be empty.
func (s *sendQueue) pop(now roce.Time) *Message {
	for {
		list := &s.fresh
		if list.head == nil {
			list = &s.old
		}
		f := list.head
		if f.len > 0 && (f.deficit > 0 || list == &s.old && f.next == nil) {
			return s.popFrom(now, f, math.MaxInt)
		}
		list.head = f.next
		if f.len == 0 && list == &s.old {
			s.retire(f)
			continue
		}
		// An empty fresh flow goes round once too, or it could go first for ever.
		if f.deficit <= 0 {
			f.deficit += flowQuantum
		}
		s.old.push(f)
	}
}

// popShort returns a message that may go ahead of the rest of long, or nil.
func (s *sendQueue) popShort(now roce.Time, long *Message) *Message {
	if f := s.interrupter(long); f != nil {
		return s.popFrom(now, f, flowQuantum)
	}
	return nil
}

// popFrom returns the next message of f, which must have one, or nil if that is
// above longest.
func (s *sendQueue) popFrom(now roce.Time, f *flow, longest int) *Message {
	m := s.control(now, f, longest)
	if m == nil {
		return nil
	}
	f.deficit = max(f.deficit-len(m.Data), -MaxMessage)
	if s.len == 0 {
		s.retireAll()
	}
	return m
}

// interrupter returns a flow that may go ahead of the rest of long, or nil. Its
// next message is short and of another flow, and it has not used up its turn.
func (s *sendQueue) interrupter(long *Message) *flow {
	for _, f := range [...]*flow{s.fresh.head, s.old.head} {
		for ; f != nil; f = f.next {
			if m := f.messages.head; m != nil && f.deficit > 0 && len(m.Data) <= flowQuantum && f.key != flowKey(long.Flow) {
				return f
			}
		}
	}
	return nil
}

func (s *sendQueue) retireAll() {
	for _, list := range [...]*flowList{&s.fresh, &s.old} {
		for ; list.head != nil; list.head = list.head.next {
			s.retire(list.head)
		}
	}
}

// control returns f's next message that CoDel lets pass, or nil on coming to one
// above longest. It never drops the last.
func (s *sendQueue) control(now roce.Time, f *flow, longest int) *Message {
	for len(f.messages.head.Data) <= longest {
		m := s.take(f)
		switch waited := now.Sub(m.queued); {
		case f.memory <= sparseBacklog || s.lenient:
			f.codel.signalAt = 0
			return m
		case overdue(waited, f.len):
		case !f.codel.signal(now, waited, f.len):
			return m
		case s.mark != nil && s.mark(m.Data):
			s.counters.MarkedQueueDelay++
			return m
		}
		s.counters.DroppedQueueDelay++
		s.pool.Put(m)
	}
	return nil
}

// drain empties the queue and appends its messages to all, flow by flow.
func (s *sendQueue) drain(all []*Message) []*Message {
	for _, f := range [...]*flow{s.fresh.head, s.old.head} {
		for ; f != nil; f = f.next {
			for f.len > 0 {
				all = append(all, s.take(f))
			}
		}
	}
	s.retireAll()
	return all
}

func (s *sendQueue) contains(matches func(*Message) bool) bool {
	for _, f := range [...]*flow{s.fresh.head, s.old.head} {
		for ; f != nil; f = f.next {
			for m := f.messages.head; m != nil; m = m.next {
				if matches(m) {
					return true
				}
			}
		}
	}
	return false
}

func (s *sendQueue) grown() bool { return s.flows > keptFlows }

// trim frees the flow records of an empty queue.
func (s *sendQueue) trim() {
	*s = sendQueue{pool: s.pool, counters: s.counters, mark: s.mark}
}
