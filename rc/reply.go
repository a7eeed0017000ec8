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
func (r *responder) transmitReply(b *roce.Batch) bool {
	var fits bool
	switch {
	case r.owed == replyFatal:
		fits = r.addReply(b, r.fatal, r.expected, r.msn)
	case r.owed == replyRNR || r.starved && r.Selective:
		fits = r.addReply(b, roce.RNRNAK|rnrTimer, r.expected, r.msn)
	case r.held.span > 0:
		fits = r.addRuns(b)
	case r.owed == replyNAK && r.Selective:
		fits = r.addReply(b, roce.NAKSequence, r.expected, run{}.encode())
	case r.owed == replyNAK:
		fits = r.addReply(b, roce.NAKSequence, r.expected, r.msn)
	default:
		r.duplicate = r.duplicate && r.acked != r.expected // else this ACK says it
		fits = r.addACK(b)
	}
	if !fits {
		return false
	}
	// An ACK that brings no news tells a selective requester of a needless
	// resend. That is only a hint, and can be lost if b is full.
	if r.duplicate && r.Selective && r.owed == replyACK && !r.starved {
		r.addACK(b)
	}
	r.owed, r.duplicate, r.acked = replyNone, false, r.expected
	return true
}

func (r *responder) addACK(b *roce.Batch) bool {
	return r.addReply(b, roce.ACK, r.expected.Add(-1), r.msn)
}

// addRuns goes on from where a full batch has stopped it, if one has.
func (r *responder) addRuns(b *roce.Batch) bool {
	for {
		news := r.held.nextNews(r.expected, r.told)
		if news.length == 0 {
			r.told = 0
			r.held.replies++
			return true
		}
		if !r.addReply(b, roce.NAKSequence, r.expected, news.encode()) {
			return false
		}
		r.told = news.end()
	}
}

func (r *responder) addReply(b *roce.Batch, s roce.Syndrome, psn roce.PSN, msn uint32) bool {
	p := roce.Packet{Opcode: roce.OpAcknowledge, PKey: r.PKey, DestQPN: r.RemoteQPN, PSN: psn, Syndrome: s, MSN: msn}
	if !b.Add(&r.Path, &p) {
		return false
	}
	if s == roce.NAKSequence {
		r.Counters.SequenceNAKsSent++
	} else if s.IsRNR() {
		r.Counters.RNRNAKsSent++
	}
	return true
}
