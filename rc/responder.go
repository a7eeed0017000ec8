package rc

import "ipoibd/roce"

// responder is the receiving half of a QP. Its table of states is at [reply].
type responder struct {
	*endpoint

	expected roce.PSN
	msn      uint32
	partial  assembly
	guess    int // the length of the last message of several packets
	whole    messageList
	held     holdBuffer

	owed      reply
	fatal     roce.Syndrome
	acked     roce.PSN // what was expected at the last reply
	told      int      // offset up to which the owed reply has told of runs
	refused   int      // packets from the expected to the highest that was refused
	nakked    bool     // the peer has been told to go back to the expected
	starved   bool     // the expected was refused for lack of a buffer
	duplicate bool     // one has arrived since the last reply
}

// isRequest reports whether op is an RC request, served here or not.
func isRequest(op roce.Opcode) bool {
	const firstResponse, lastResponse = 0x0d, 0x12
	return op.IsRC() && (op < firstResponse || op > lastResponse)
}

func (r *responder) receive(now roce.Time, p *roce.Packet) error {
	ahead := p.PSN.Sub(r.expected)
	if ahead < 0 {
		r.receiveDuplicate()
		return nil
	}
	if ahead > 0 {
		return r.receiveEarly(now, p, ahead)
	}
	if err := r.accept(p.Opcode, p.Payload); err != nil {
		return err
	}
	if p.AckReq {
		r.owe(replyACK)
	}
	if r.held.span > 0 {
		r.owe(replyACK)
		r.acceptHeld()
	}
	return nil
}

func (r *responder) receiveDuplicate() {
	r.Counters.DuplicateRequests++
	r.duplicate = true
	r.owe(replyACK)
}

func (r *responder) receiveEarly(now roce.Time, p *roce.Packet, ahead int) error {
	if r.Selective && ahead < r.span && len(p.Payload) <= r.mtu {
		if r.held.has(r.expected, ahead) {
			r.held.at(p.PSN).arrived, r.told = r.held.replies, 0 // the peer has not heard of it
			r.receiveDuplicate()
			return nil
		}
		if m := r.Pool.getSpare(len(p.Payload)); m != nil {
			r.Counters.OutOfSequence++
			if p.AckReq || ahead != r.held.span { // a hole opens or closes
				r.owe(replyACK)
			}
			copy(m.Data, p.Payload)
			r.held.put(r.expected, ahead, p.Opcode, m)
			r.told = 0
			r.scheduleTrim(now)
			return nil
		}
	}
	r.Counters.OutOfSequence++
	r.refused = max(r.refused, ahead+1)
	if !r.nakked {
		r.nakked = true
		r.owe(replyNAK)
	}
	return ErrSequence
}

// acceptHeld goes on, after the expected packet, with those that came before it.
func (r *responder) acceptHeld() {
	r.told = 0
	// A resend may have got ahead of a copy that was waiting for a buffer.
	if m := r.held.shift(r.expected.Add(-1)); m != nil {
		r.Pool.Put(m)
	}
	for r.held.has(r.expected, 0) {
		if h := r.held.at(r.expected); r.accept(h.opcode, h.payload.Data) != nil {
			return
		}
		r.Pool.Put(r.held.shift(r.expected.Add(-1)))
	}
}

// accept executes the request with the expected PSN.
func (r *responder) accept(op roce.Opcode, payload []byte) error {
	var first, last, valid bool
	switch n := len(payload); op {
	case roce.OpSendMiddle:
		valid = n == r.mtu
	case roce.OpSendFirst:
		first, valid = true, n == r.mtu
	case roce.OpSendLast, roce.OpSendLastImm:
		last, valid = true, n > 0 && n <= r.mtu
	case roce.OpSendOnly, roce.OpSendOnlyImm:
		first, last, valid = true, true, n <= r.mtu
	default:
	}
	if !valid || first == r.partial.open {
		return r.reject(roce.NAKInvalidRequest, ErrInvalidRequest)
	}
	if r.partial.length+len(payload) > r.MaxReceive {
		return r.reject(roce.NAKRemoteOperation, ErrTooLong)
	}
	if (first || r.partial.lacks(len(payload))) && !r.makeRoom(len(payload), first, last) {
		return ErrNotReady
	}
	r.partial.add(payload)
	if last {
		r.complete()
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
func (r *responder) makeRoom(n int, first, last bool) bool {
	size := r.MaxReceive
	if last {
		size = r.partial.length + n
	} else if first && r.Selective { // a plain peer expects no RNR NAK within a message
		size = min(size, max(r.guess, 2*r.mtu))
	}
	switch {
	case r.partial.reserve(r.Pool, size):
	case r.NeverRNR:
		r.partial.drop(r.Pool)
	default:
		r.nakked, r.starved = true, true
		r.owe(replyRNR)
		return false
	}
	return true
}

func (r *responder) complete() {
	if r.partial.length > r.mtu {
		r.guess = r.partial.length
	}
	if m := r.partial.finish(r.Pool); m != nil {
		r.whole.push(m)
		r.Counters.MessagesReceived++
	} else {
		r.Counters.DroppedNoBuffer++
	}
	r.msn++
}

func (r *responder) reject(s roce.Syndrome, err error) error {
	r.owed, r.fatal = replyFatal, s
	r.fail(err)
	return err
}

func (r *responder) close() {
	r.partial.drop(r.Pool)
	for m := r.whole.pop(); m != nil; m = r.whole.pop() {
		r.Pool.Put(m)
	}
	for _, h := range r.held.ring {
		if h.payload != nil {
			r.Pool.Put(h.payload)
		}
	}
	*r = responder{endpoint: r.endpoint}
}
