package rc

import "ipoibd/roce"

// responder is the receiving half of a QP. Its table of states is at [reply].
type responder struct {
	expected roce.PSN
	msn      uint32
	partial  assembly
	guess    int // the length of the last message of several packets
	whole    messageList
	held     holdBuffer

	owed      reply
	fatal     roce.Syndrome
	acked     roce.PSN // E at the last reply
	told      int      // offset up to which the owed reply has told of runs
	refused   int      // packets from E to the highest that was refused
	nakked    bool     // the peer has been told to go back to E
	starved   bool     // E was refused for lack of a buffer
	duplicate bool     // one has arrived since the last reply
}

// isRequest reports whether op is an RC request, served here or not.
func isRequest(op roce.Opcode) bool {
	const firstResponse, lastResponse = 0x0d, 0x12
	return op.IsRC() && (op < firstResponse || op > lastResponse)
}

func (q *QP) receiveRequest(now roce.Time, p *roce.Packet) error {
	r := &q.responder
	ahead := p.PSN.Sub(r.expected)
	if ahead < 0 {
		q.receiveDuplicate()
		return nil
	}
	if ahead > 0 {
		return q.receiveEarly(now, p, ahead)
	}
	if err := q.accept(p.Opcode, p.Payload); err != nil {
		return err
	}
	if p.AckReq {
		r.owe(replyACK)
	}
	if r.held.span > 0 {
		r.owe(replyACK)
		q.acceptHeld()
	}
	return nil
}

func (q *QP) receiveDuplicate() {
	q.cfg.Counters.DuplicateRequests++
	q.responder.duplicate = true
	q.responder.owe(replyACK)
}

func (q *QP) receiveEarly(now roce.Time, p *roce.Packet, ahead int) error {
	r := &q.responder
	if q.cfg.Selective && ahead < q.span && len(p.Payload) <= q.mtu {
		if r.held.has(r.expected, ahead) {
			r.held.slot(p.PSN).arrived, r.told = r.held.replies, 0 // the peer has not heard of it
			q.receiveDuplicate()
			return nil
		}
		if m := q.cfg.Pool.getSpare(len(p.Payload)); m != nil {
			q.cfg.Counters.OutOfSequence++
			if p.AckReq || ahead != r.held.span { // a hole opens or closes
				r.owe(replyACK)
			}
			copy(m.Data, p.Payload)
			r.held.put(r.expected, ahead, p.Opcode, m)
			r.told = 0
			q.scheduleTrim(now)
			return nil
		}
	}
	q.cfg.Counters.OutOfSequence++
	r.refused = max(r.refused, ahead+1)
	if !r.nakked {
		r.nakked = true
		r.owe(replyNAK)
	}
	return ErrSequence
}

// acceptHeld goes on, after the expected packet, with those that came before it.
func (q *QP) acceptHeld() {
	r := &q.responder
	r.told = 0
	// A resend may have got ahead of a copy that was waiting for a buffer.
	if m := r.held.shift(r.expected.Add(-1)); m != nil {
		q.cfg.Pool.Put(m)
	}
	for r.held.has(r.expected, 0) {
		if h := r.held.slot(r.expected); q.accept(h.opcode, h.payload.Data) != nil {
			return
		}
		q.cfg.Pool.Put(r.held.shift(r.expected.Add(-1)))
	}
}

// accept executes the request with the expected PSN.
func (q *QP) accept(op roce.Opcode, payload []byte) error {
	r := &q.responder
	var first, last, valid bool
	switch n := len(payload); op {
	case roce.OpSendMiddle:
		valid = n == q.mtu
	case roce.OpSendFirst:
		first, valid = true, n == q.mtu
	case roce.OpSendLast, roce.OpSendLastImm:
		last, valid = true, n > 0 && n <= q.mtu
	case roce.OpSendOnly, roce.OpSendOnlyImm:
		first, last, valid = true, true, n <= q.mtu
	default:
	}
	if !valid || first == r.partial.open {
		return q.reject(roce.NAKInvalidRequest, ErrInvalidRequest)
	}
	if r.partial.length+len(payload) > q.cfg.MaxReceive {
		return q.reject(roce.NAKRemoteOperation, ErrTooLong)
	}
	if (first || r.partial.lacks(len(payload))) && !q.makeRoom(len(payload), first, last) {
		return ErrNotReady
	}
	r.partial.add(payload)
	if last {
		q.complete()
	}
	r.expected = r.expected.Add(1)
	if r.nakked || r.refused > 0 {
		r.closeGap()
	}
	return nil
}

// closeGap notes that the expected packet has come. A NAK that is still unsent
// stays owed only while it has something to ask for.
func (r *responder) closeGap() {
	r.refused = max(r.refused-1, 0)
	switch {
	case r.owed < replyNAK:
		r.refused, r.nakked = 0, false
	case r.refused == 0:
		r.owed, r.nakked = replyACK, false
	default:
		r.owed = replyNAK
	}
	r.starved = false
}

// makeRoom finds a buffer for a message's next n bytes, or owes an RNR NAK.
func (q *QP) makeRoom(n int, first, last bool) bool {
	r := &q.responder
	size := q.cfg.MaxReceive
	if last {
		size = r.partial.length + n
	} else if first && q.cfg.Selective { // a plain peer expects no RNR NAK within a message
		size = min(size, max(r.guess, 2*q.mtu))
	}
	switch {
	case r.partial.reserve(q.cfg.Pool, size):
	case q.cfg.NeverRNR:
		r.partial.drop(q.cfg.Pool)
	default:
		r.nakked, r.starved = true, true
		r.owe(replyRNR)
		return false
	}
	return true
}

func (q *QP) complete() {
	r := &q.responder
	if r.partial.length > q.mtu {
		r.guess = r.partial.length
	}
	if m := r.partial.finish(q.cfg.Pool); m != nil {
		r.whole.push(m)
		q.cfg.Counters.MessagesReceived++
	} else {
		q.cfg.Counters.DroppedNoBuffer++
	}
	r.msn++
}

func (q *QP) reject(s roce.Syndrome, err error) error {
	q.responder.owed, q.responder.fatal = replyFatal, s
	q.fail(err)
	return err
}

func (r *responder) close(pool *Pool) {
	r.partial.drop(pool)
	for m := r.whole.pop(); m != nil; m = r.whole.pop() {
		pool.Put(m)
	}
	for _, h := range r.held.ring {
		if h.payload != nil {
			pool.Put(h.payload)
		}
	}
	*r = responder{}
}
