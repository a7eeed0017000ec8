package rc

import "ipoibd/roce"

// reply is what the responder owes. Replies are coalesced: of all that fall due
// between two calls of Transmit, only the highest is sent, with the state as it
// is then. E is the expected PSN.
//
//	arrival                   action                         reply
//	E                         accept, then what is held      ACK if AckReq
//	E, no buffer              refuse                         RNR NAK
//	E, no buffer, NeverRNR    accept, drop the message       ACK if AckReq
//	E, invalid or too long    fail                           fatal NAK
//	behind E                  count as duplicate             ACK
//	ahead of E                refuse                         NAK, once per gap
//	ahead of E, selective     hold                           report, if there is news
//
// While packets are held, each ACK is sent as a NAK with a report.
type reply uint8

const (
	replyNone reply = iota
	replyACK
	replyNAK
	replyRNR
	replyFatal
)

// rnrTimer asks for 1.28 ms, about as long as a full pool takes to turn over.
const rnrTimer = 14

type responder struct {
	expected roce.PSN
	msn      uint32
	open     bool     // a message has begun
	length   int      // of that message so far
	partial  *Message // its buffer, or nil if it is being dropped
	whole    messageList
	held     holdBuffer

	owed      reply
	fatal     roce.Syndrome
	refused   int  // packets from E to the highest that was refused
	nakked    bool // the peer has been told to go back to E
	starved   bool // E was refused for lack of a buffer
	duplicate bool // one has arrived since the last reply
}

func (r *responder) owe(kind reply) { r.owed = max(r.owed, kind) }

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
			q.receiveDuplicate()
			return nil
		}
		if m := q.cfg.Pool.getSpare(len(p.Payload)); m != nil {
			q.cfg.Counters.OutOfSequence++
			if p.AckReq || ahead != r.held.span { // a hole opens or closes
				r.owe(replyACK)
			}
			m.opcode = p.Opcode
			copy(m.Data, p.Payload)
			r.held.put(r.expected, ahead, m)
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
	// A resend may have got ahead of a copy that was waiting for a buffer.
	if m := r.held.shift(r.expected.Add(-1)); m != nil {
		q.cfg.Pool.Put(m)
	}
	for r.held.has(r.expected, 0) {
		m := *r.held.slot(r.expected)
		if q.accept(m.opcode, m.Data) != nil {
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
	if !valid || first == r.open {
		return q.reject(roce.NAKInvalidRequest, ErrInvalidRequest)
	}
	if r.length+len(payload) > q.cfg.MaxReceive {
		return q.reject(roce.NAKRemoteOperation, ErrTooLong)
	}
	if first && !q.begin(len(payload), last) {
		return ErrNotReady
	}
	if r.partial != nil {
		copy(r.partial.Data[r.length:], payload)
	}
	r.length += len(payload)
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

// begin opens a message whose first packet has n bytes.
func (q *QP) begin(n int, last bool) bool {
	r := &q.responder
	if !last {
		n = q.cfg.MaxReceive
	}
	r.partial = q.cfg.Pool.getReceive(n)
	if r.partial == nil && !q.cfg.NeverRNR {
		r.nakked, r.starved = true, true
		r.owe(replyRNR)
		return false
	}
	r.open = true
	return true
}

func (q *QP) complete() {
	r := &q.responder
	if m := r.partial; m != nil {
		m.Data = m.Data[:r.length]
		r.whole.push(m)
		q.cfg.Counters.MessagesReceived++
	} else {
		q.cfg.Counters.DroppedNoBuffer++
	}
	r.open, r.length, r.partial = false, 0, nil
	r.msn++
}

func (q *QP) reject(s roce.Syndrome, err error) error {
	q.responder.owed, q.responder.fatal = replyFatal, s
	q.fail(err)
	return err
}

// transmitReply adds the owed reply to b, and reports false if b is full.
func (q *QP) transmitReply(b *roce.Batch) bool {
	r := &q.responder
	p := roce.Packet{Opcode: roce.OpAcknowledge, PKey: q.cfg.PKey, DestQPN: q.cfg.RemoteQPN, PSN: r.expected, MSN: r.msn}
	switch {
	case r.owed == replyFatal:
		p.Syndrome = r.fatal
	case r.owed == replyRNR || r.starved && q.cfg.Selective:
		p.Syndrome = roce.RNRNAK | rnrTimer
	case r.owed == replyNAK || r.held.span > 0:
		p.Syndrome, p.Payload = roce.NAKSequence, q.buildReport()
	default:
		p.Syndrome, p.PSN, p.Payload = roce.ACK, r.expected.Add(-1), q.buildReport()
	}
	if !b.Add(&q.cfg.Path, &p) {
		return false
	}
	r.owed, r.duplicate = replyNone, false
	if p.Syndrome == roce.NAKSequence {
		q.cfg.Counters.SequenceNAKsSent++
	} else if p.Syndrome.IsRNR() {
		q.cfg.Counters.RNRNAKsSent++
	}
	return true
}

// buildReport returns the report for the next reply, or nil if it needs none.
func (q *QP) buildReport() report {
	r := &q.responder
	if !q.cfg.Selective || r.held.span == 0 && !r.duplicate {
		return nil
	}
	rep := newReport(q.cfg.Pool.report[:], r.held.span)
	if r.duplicate {
		rep[0] = reportDuplicate
	}
	for i := 1; i < r.held.span; i++ {
		if r.held.has(r.expected, i) {
			rep.hold(i)
		}
	}
	return rep
}

func (r *responder) close(pool *Pool) {
	if r.partial != nil {
		pool.Put(r.partial)
	}
	for m := r.whole.pop(); m != nil; m = r.whole.pop() {
		pool.Put(m)
	}
	for _, m := range r.held.ring {
		if m != nil {
			pool.Put(m)
		}
	}
	*r = responder{}
}

// holdBuffer keeps the packets that arrived ahead of the expected one.
type holdBuffer struct {
	ring []*Message // by PSN; its length is a power of two
	span int        // packets from the expected to the highest held, or 0
}

func (h *holdBuffer) slot(psn roce.PSN) **Message { return &h.ring[int(psn)&(len(h.ring)-1)] }

func (h *holdBuffer) has(expected roce.PSN, ahead int) bool {
	return ahead < h.span && *h.slot(expected.Add(ahead)) != nil
}

func (h *holdBuffer) put(expected roce.PSN, ahead int, m *Message) {
	if ahead >= len(h.ring) {
		h.ring = regrow(h.ring, expected, ahead+1)
	}
	*h.slot(expected.Add(ahead)) = m
	h.span = max(h.span, ahead+1)
}

// shift moves past psn, which has just been accepted, and returns its packet
// if that was held.
func (h *holdBuffer) shift(psn roce.PSN) *Message {
	slot := h.slot(psn)
	m := *slot
	*slot = nil
	h.span--
	return m
}
