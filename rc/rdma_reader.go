package rc

import (
	"fmt"

	"ipoibd/roce"
)

// reader is the requester's side of a READ. A READ is one request, but takes a
// PSN for each packet of its response. It begins only when the requester is idle,
// and so has the requester's next PSNs, its retries and its RTT to itself.
type reader struct {
	rq *requester

	from Region // what has yet to arrive
	into []byte
	left int // packets

	owed      bool // the request is to be sent
	again     bool // it has been sent before
	rewound   bool // a gap has been acted on, with no progress or timeout since
	sentAt    roce.Time
	timeoutAt roce.Time
}

func (r *reader) begin(from Region, into []byte) {
	*r = reader{rq: r.rq, from: from.part(0, len(into)), into: into, left: r.rq.packetsFor(len(into)), owed: true, timeoutAt: roce.Never}
}

func (r *reader) busy() bool { return r.left > 0 }

// request asks for all that has not arrived, and reports false if b is full.
func (r *reader) request(now roce.Time, b *roce.Batch) bool {
	if !r.owed {
		return true
	}
	rq := r.rq
	p := roce.Packet{Opcode: opRead, AckReq: true, PKey: rq.PKey, DestQPN: rq.RemoteQPN, PSN: rq.flight.oldest, Opaque: r.from.encode()}
	if !b.Add(&rq.Path, &p) {
		return false
	}
	if r.sentAt = now; r.again {
		rq.Counters.Retransmitted++
		r.sentAt = roce.Never // nobody can tell which copy is answered
	}
	r.owed, r.again, r.timeoutAt = false, true, now.Add(rq.timeoutInterval(now))
	return true
}

func (r *reader) wants(p *roce.Packet) bool {
	return p.Opcode >= opReadFirst && p.Opcode <= opReadOnly || p.Opcode == roce.OpAcknowledge && r.busy()
}

func (r *reader) receive(now roce.Time, p *roce.Packet) error {
	rq, ahead := r.rq, p.PSN.Sub(r.rq.flight.oldest)
	switch isData := p.Opcode != roce.OpAcknowledge; {
	case ahead < 0:
		return nil // a duplicate, or the answer to an earlier operation
	case ahead >= r.left || !r.again:
		return ErrBadAck
	case isData && ahead == 0:
		return r.accept(now, p)
	case isData:
		rq.Counters.OutOfSequence++
		r.rewind(now)
		return ErrSequence
	case p.Syndrome == roce.NAKSequence:
		rq.Counters.SequenceNAKsReceived++
		r.rewind(now)
	case p.Syndrome.IsACK(): // it has overtaken responses, which were therefore lost
		r.rewind(now)
	case !p.Syndrome.IsRNR(): // a READ needs no buffer, so leave that to the timer
		rq.fail(fmt.Errorf("%w with NAK %#x", ErrRemote, uint8(p.Syndrome)))
	}
	return nil
}

// accept takes the next response. Any but the last may be called First, since
// each repeated request starts a response of its own.
func (r *reader) accept(now roce.Time, p *roce.Packet) error {
	rq := r.rq
	n, last := min(len(r.into), rq.mtu), p.Opcode == opReadLast || p.Opcode == opReadOnly
	if len(p.Payload) != n || last != (r.left == 1) {
		return ErrBadAck
	}
	copy(r.into, p.Payload)
	r.from, r.into, r.left = r.from.part(n, len(r.into)-n), r.into[n:], r.left-1
	rq.flight.oldest = rq.flight.oldest.Add(1)
	if r.sentAt != roce.Never {
		rq.rtt.sample(max(now.Sub(r.sentAt), 1))
		r.sentAt = roce.Never
	}
	rq.retry.attempts, rq.retry.backoff, r.rewound = 0, 0, false
	if r.timeoutAt = now.Add(rq.timeoutInterval(now)); last {
		r.owed, r.timeoutAt = false, roce.Never
	}
	return nil
}

// rewind asks again, once for each gap.
func (r *reader) rewind(now roce.Time) {
	if !r.rewound {
		r.retry(now)
		r.rewound = true
	}
}

func (r *reader) timeout(now roce.Time) {
	r.rq.Counters.AckTimeouts++
	r.rq.retry.backoff++
	r.rewound = false
	r.retry(now)
}

func (r *reader) retry(now roce.Time) {
	r.rq.retry.sawLoss(now)
	r.owed, r.timeoutAt = r.rq.spendRetry(), roce.Never
}
