package rc

import (
	"iter"

	"ipoibd/roce"
)

const (
	// maxQueued bounds the memory of a send queue, however much the pool has free.
	maxQueued = 8 << 20

	// Flows are found in a hash table with chains. A small flow that shares a record with a
	// bulk flow waits behind its backlog, so the first exactFlows records of a chain are for
	// one flow each. To bound the table, a further record is for all flows whose keys begin
	// with the same sharedBits.
	chainBits  = 6
	flowChains = 1 << chainBits
	exactFlows = 8
	sharedBits = 10
	// keptFlows is how many flow records an idle queue keeps.
	keptFlows = 8

	// flowQuantum is a flow's turn. A flow that sends less between two rounds is sparse.
	flowQuantum = 8 << 10
	// sparseBacklog is the memory up to which a flow is not dropped for its delay.
	// Such a flow has only waited for another flow's long message, or for the path.
	sparseBacklog = 2 * flowQuantum
)

// flow is the backlog of one flow. It exists only while it is on a flowList.
type flow struct {
	messages messageList
	len      int
	memory   int
	deficit  int
	codel    codel
	key      flowKey
	shared   bool
	chain    *flow // next in the hash table, or next spare
	next     *flow // on its flowList
}

// flowKey is a flow's hash, mixed so that its first bits depend on all of the hash.
type flowKey uint32

func keyOf(m *Message) flowKey { return flowKey(m.Flow * 0x9e3779b1) }

func (k flowKey) prefix(bits int) uint32 { return uint32(k) >> (32 - bits) }

func (f *flow) matches(key flowKey) bool {
	return f.key == key || f.shared && f.key.prefix(sharedBits) == key.prefix(sharedBits)
}

type flowList struct{ head, tail *flow }

func (l *flowList) push(f *flow) {
	f.next = nil
	if l.head == nil {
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

	len    int
	bytes  int
	memory int // by capacity

	fresh, old flowList
	chains     [flowChains]*flow
	spare      *flow
	flows      int // records, in use or spare
}

func (s *sendQueue) push(now roce.Time, m *Message) {
	f := s.flowOf(keyOf(m))
	m.queued = now
	f.messages.push(m)
	f.len++
	f.memory += cap(m.Data)
	s.len++
	s.bytes += len(m.Data)
	s.memory += cap(m.Data)
}

// active yields the flows that are on a list, in the order of their turns.
func (s *sendQueue) active() iter.Seq[*flow] {
	return func(yield func(*flow) bool) {
		for _, f := range [...]*flow{s.fresh.head, s.old.head} {
			for ; f != nil; f = f.next {
				if !yield(f) {
					return
				}
			}
		}
	}
}

// flowOf finds a flow, or makes it active. A chain is in the order of age, so a
// flow keeps its record until that is retired, and its messages stay in order.
func (s *sendQueue) flowOf(key flowKey) *flow {
	link := &s.chains[key.prefix(chainBits)]
	length := 0
	for ; *link != nil; link = &(*link).chain {
		if (*link).matches(key) {
			return *link
		}
		length++
	}
	f := s.spare
	if f == nil {
		f = new(flow)
		s.flows++
	}
	s.spare = f.chain
	*f = flow{key: key, shared: length >= exactFlows, deficit: flowQuantum}
	*link = f
	s.fresh.push(f)
	return f
}

// retire makes a spare of f, which is empty and on no list.
func (s *sendQueue) retire(f *flow) {
	link := &s.chains[f.key.prefix(chainBits)]
	for *link != f {
		link = &(*link).chain
	}
	*link = f.chain
	f.chain = s.spare
	s.spare = f
}

// shrinkTo drops the oldest messages of the largest flows until limit is kept.
func (s *sendQueue) shrinkTo(limit int) {
	for s.memory > limit {
		var largest *flow
		for f := range s.active() {
			if largest == nil || f.memory > largest.memory {
				largest = f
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
func (s *sendQueue) pop(now roce.Time, params codelParams) *Message {
	for {
		list := &s.fresh
		if list.head == nil {
			list = &s.old
		}
		f := list.head
		if f.len > 0 && (f.deficit > 0 || list == &s.old && f.next == nil) {
			m := s.takeControlled(now, f, params)
			s.charge(f, m)
			return m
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

// charge counts m, which has left the queue, against the turn of its flow.
func (s *sendQueue) charge(f *flow, m *Message) {
	f.deficit = max(f.deficit-len(m.Data), -MaxMessage)
	if s.len == 0 {
		s.retireAll()
	}
}

// sparseFlow returns a flow that has little waiting and has not used up its turn,
// or nil. It passes over the flow of unfinished, if that is not nil.
func (s *sendQueue) sparseFlow(unfinished *Message) *flow {
	for f := range s.active() {
		sparse := f.len > 0 && f.deficit > 0 && f.memory <= flowQuantum
		if sparse && (unfinished == nil || !f.matches(keyOf(unfinished))) {
			return f
		}
	}
	return nil
}

// popSparse returns the next message of f, which sparseFlow has returned.
func (s *sendQueue) popSparse(f *flow) *Message {
	m := s.take(f)
	s.charge(f, m)
	return m
}

func (s *sendQueue) retireAll() {
	for _, list := range [...]*flowList{&s.fresh, &s.old} {
		for ; list.head != nil; list.head = list.head.next {
			s.retire(list.head)
		}
	}
}

// takeControlled returns f's next message that CoDel lets pass. It never drops the last.
func (s *sendQueue) takeControlled(now roce.Time, f *flow, params codelParams) *Message {
	for {
		m := s.take(f)
		if f.memory <= sparseBacklog || params.suspended {
			f.codel.signalAt = 0
			return m
		}
		waited := now.Sub(m.queued)
		if !overdue(waited, f.len) {
			congested := f.codel.signal(now, waited, f.len, params.rtt)
			if !congested {
				return m
			}
			marked := s.mark != nil && s.mark(m.Data)
			if marked {
				s.counters.MarkedQueueDelay++
				return m
			}
		}
		s.counters.DroppedQueueDelay++
		s.pool.Put(m)
	}
}

// drain empties the queue and appends its messages to all, flow by flow.
func (s *sendQueue) drain(all []*Message) []*Message {
	for f := range s.active() {
		for f.len > 0 {
			all = append(all, s.take(f))
		}
	}
	s.retireAll()
	return all
}

func (s *sendQueue) contains(matches func(*Message) bool) bool {
	for f := range s.active() {
		for m := f.messages.head; m != nil; m = m.next {
			if matches(m) {
				return true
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
