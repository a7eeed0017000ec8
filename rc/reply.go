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
//	behind E, or held         count as duplicate             ACK
//	ahead of E                refuse                         NAK, once per gap
//	ahead of E, selective     hold                           ACK if a hole opens or closes, or AckReq
//
// While packets are held, an ACK is sent as NAKs that tell of their runs.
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

func (r *responder) owe(kind reply) { r.owed = max(r.owed, kind) }

// transmitReply adds the owed reply to b, and reports false if b is full.
func (q *QP) transmitReply(b *roce.Batch) bool {
	r := &q.responder
	var fits bool
	switch {
	case r.owed == replyFatal:
		fits = q.addReply(b, r.fatal, r.expected, r.msn)
	case r.owed == replyRNR || r.starved && q.cfg.Selective:
		fits = q.addReply(b, roce.RNRNAK|rnrTimer, r.expected, r.msn)
	case r.held.span > 0:
		fits = q.addRuns(b)
	case r.owed == replyNAK && q.cfg.Selective:
		fits = q.addReply(b, roce.NAKSequence, r.expected, run{}.encode())
	case r.owed == replyNAK:
		fits = q.addReply(b, roce.NAKSequence, r.expected, r.msn)
	default:
		r.duplicate = r.duplicate && r.acked != r.expected // else this ACK says it
		fits = q.addACK(b)
	}
	if !fits {
		return false
	}
	// An ACK that brings no news tells a selective requester of a needless
	// resend. That is only a hint, and can be lost if b is full.
	if r.duplicate && q.cfg.Selective && r.owed == replyACK && !r.starved {
		q.addACK(b)
	}
	r.owed, r.duplicate, r.acked = replyNone, false, r.expected
	return true
}

func (q *QP) addACK(b *roce.Batch) bool {
	return q.addReply(b, roce.ACK, q.responder.expected.Add(-1), q.responder.msn)
}

// addRuns goes on from where a full batch has stopped it, if one has.
func (q *QP) addRuns(b *roce.Batch) bool {
	r := &q.responder
	for {
		news := r.held.nextNews(r.expected, r.told)
		if news.length == 0 {
			r.told = 0
			r.held.replies++
			return true
		}
		if !q.addReply(b, roce.NAKSequence, r.expected, news.encode()) {
			return false
		}
		r.told = news.end()
	}
}

func (q *QP) addReply(b *roce.Batch, s roce.Syndrome, psn roce.PSN, msn uint32) bool {
	p := roce.Packet{Opcode: roce.OpAcknowledge, PKey: q.cfg.PKey, DestQPN: q.cfg.RemoteQPN, PSN: psn, Syndrome: s, MSN: msn}
	if !b.Add(&q.cfg.Path, &p) {
		return false
	}
	if s == roce.NAKSequence {
		q.cfg.Counters.SequenceNAKsSent++
	} else if s.IsRNR() {
		q.cfg.Counters.RNRNAKsSent++
	}
	return true
}
