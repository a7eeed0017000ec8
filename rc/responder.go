package rc

import "ipoibd/roce"

// responder is the receiving half of a QP. Its table of states is at [reply].
type responder struct {
	*endpoint

	expected roce.PSN
	msn      uint32
	partial  assembly
	paused   assembly // a message that another has interrupted
	guess    int      // the length of the last message of several packets
	whole    messageList
	held     holdBuffer
	account  receiveAccount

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
	err := r.dispatch(now, p)
	r.settle()
	return err
}

// settle tells the pool what r keeps.
func (r *responder) settle() {
	if bytes := r.partial.memory() + r.paused.memory() + r.held.memory; bytes != r.account.bytes {
		r.Pool.receivers.update(r, bytes)
	}
}

func (r *responder) framingOf(p *roce.Packet) framing {
	return framing{p.Opcode, p.Solicited && r.Interleave, p.MigReq && r.Interleave, p.Sealed}
}

func (r *responder) dispatch(now roce.Time, p *roce.Packet) error {
	ahead := p.PSN.Sub(r.expected)
	if ahead < 0 {
		r.receiveDuplicate()
		return nil
	}
	if ahead > 0 {
		return r.receiveEarly(now, p, ahead)
	}
	if err := r.accept(now, r.framingOf(p), p.Payload); err != nil {
		return err
	}
	if p.AckReq {
		r.owe(replyACK)
	}
	if r.held.span > 0 {
		r.owe(replyACK)
		r.acceptHeld(now)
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
		if m := r.bufferToHold(now, len(p.Payload)); m != nil {
			r.Counters.OutOfSequence++
			if p.AckReq || ahead != r.held.span { // a hole opens or closes
				r.owe(replyACK)
			}
			copy(m.Data, p.Payload)
			r.held.put(r.expected, ahead, r.framingOf(p), m)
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

// bufferToHold returns a buffer for a packet that is out of order, or nil.
func (r *responder) bufferToHold(now roce.Time, n int) *Message {
	if r.account.bytes == 0 {
		r.account.movedAt = now
	}
	if r.held.memory+n > r.Pool.holdShare() {
		if r.Pool.receivers.reclaim(now, r); r.held.memory+n > r.Pool.holdShare() {
			return nil
		}
	}
	return r.Pool.getReceive(n)
}

// acceptHeld goes on, after the expected packet, with those that came before it.
func (r *responder) acceptHeld(now roce.Time) {
	r.told = 0
	// A resend may have got ahead of a copy that was waiting for a buffer.
	r.held.shift(r.expected.Add(-1), r.Pool)
	for r.held.has(r.expected, 0) {
		if h := r.held.at(r.expected); r.accept(now, h.framing, h.payload.Data) != nil {
			return
		}
		r.held.shift(r.expected.Add(-1), r.Pool)
	}
}

// check tells whether a packet of n bytes ends a SEND, and whether it may come next.
func (r *responder) check(f framing, n int) (last, valid bool) {
	// A seal counts towards the path MTU, unless the packet was cut before there was a key.
	first, full := false, n == r.mtu || f.sealed && n == r.mtu-roce.SealLen
	switch f.opcode {
	case roce.OpSendMiddle:
		valid = full
	case roce.OpSendFirst:
		first, valid = true, full
	case roce.OpSendLast, roce.OpSendLastImm:
		last, valid = true, n > 0 && n <= r.mtu
	case roce.OpSendOnly, roce.OpSendOnlyImm:
		first, last, valid = true, true, n <= r.mtu
	default:
	}
	if f.resumes {
		valid = valid && first && r.paused.open
	}
	if f.pauses {
		valid = valid && last && (f.resumes || !r.paused.open)
	}
	return last, valid && first != r.partial.open
}

// accept executes the request with the expected PSN.
func (r *responder) accept(now roce.Time, f framing, payload []byte) error {
	last, valid := r.check(f, len(payload))
	if !valid {
		return r.reject(roce.NAKInvalidRequest, ErrInvalidRequest)
	}
	a, final := &r.partial, last && !f.pauses
	if f.resumes {
		a = &r.paused
	}
	if a.length+len(payload) > r.MaxReceive {
		return r.reject(roce.NAKRemoteOperation, ErrTooLong)
	}
	if (!a.open || a.lacks(len(payload))) && !r.makeRoom(now, a, len(payload), final) {
		return ErrNotReady
	}
	if !r.partial.open && !r.paused.open {
		r.account.begunAt = now
	}
	a.add(payload)
	if f.resumes {
		r.partial, r.paused = r.paused, assembly{}
	}
	if f.pauses {
		r.partial, r.paused = assembly{}, r.partial
	}
	if final {
		r.complete()
	}
	if last {
		r.msn++
	}
	r.account.movedAt = now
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
func (r *responder) makeRoom(now roce.Time, a *assembly, n int, final bool) bool {
	size := r.MaxReceive
	if final {
		size = a.length + n
	} else if !a.open && r.Selective { // a plain peer expects no RNR NAK within a message
		size = min(size, max(r.guess, 2*r.mtu))
	}
	if r.settle(); !final && size > r.Pool.receiveRoom() {
		r.Pool.receivers.reclaim(now, r)
	}
	switch {
	case (final || size <= r.Pool.receiveRoom()) && a.reserve(r.Pool, size):
	case r.NeverRNR:
		a.drop(r.Pool)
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
}

func (r *responder) reject(s roce.Syndrome, err error) error {
	r.owed, r.fatal = replyFatal, s
	r.fail(err)
	return err
}

// release gives up the unfinished messages and, if asked to, the held packets.
func (r *responder) release(held bool) {
	r.partial.drop(r.Pool)
	r.paused.drop(r.Pool)
	if held {
		r.held.clear(r.Pool)
		r.told = 0
	}
	r.settle()
}

func (r *responder) close() {
	r.release(true)
	for m := r.whole.pop(); m != nil; m = r.whole.pop() {
		r.Pool.Put(m)
	}
	*r = responder{endpoint: r.endpoint}
}
