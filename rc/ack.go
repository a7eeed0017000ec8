package rc

import (
	"fmt"
	"time"

	"ipoibd/roce"
)

// lossState finds lost packets on a selective connection, in the manner of
// RACK (RFC 8985): a packet is lost once one that was sent after it has
// arrived, and a little more time has passed.
type lossState struct {
	arrived    uint64        // order of the latest transmission known to have arrived
	reach      int           // packets from the oldest to the highest that is held
	probeOrder uint64        // order of the last probe
	rtt        time.Duration // of the latest packet that was sent only once
	reorder    time.Duration // the "little more"
	checkAt    roce.Time
}

// initialReorder is a cautious start. The allowance shrinks with each loss and
// grows with each needless resend.
const initialReorder = time.Millisecond

// delivery sums up the packets that one acknowledgement is the first to show.
type delivery struct {
	packets int
	order   uint64 // of the one that was sent last
	at      roce.Time
	resent  bool
}

func (d *delivery) add(s *sentPacket) {
	if s.state == held {
		return
	}
	d.packets++
	if s.order > d.order {
		d.order, d.at, d.resent = s.order, s.at, s.resent
	}
}

func (q *QP) receiveAck(now roce.Time, p *roce.Packet) error {
	// An ACK includes its PSN. A NAK acknowledges all before its own.
	acked := p.PSN.Sub(q.flight.oldest)
	unsent := acked >= q.flight.count
	if p.Syndrome.IsACK() {
		acked++
	}
	var r run
	if q.cfg.Selective && p.Syndrome == roce.NAKSequence {
		r = decodeRun(p.MSN)
	}
	switch {
	case acked < 0:
		return nil // overtaken by a later one
	case unsent || acked+r.end() > q.flight.count || (r.offset == 0) != (r.length == 0):
		return ErrBadAck
	}
	// An ACK without news answers a duplicate, which a probe may well be.
	if p.Syndrome.IsACK() && acked == 0 && q.loss.arrived > q.loss.probeOrder {
		q.loss.reorder = min(max(2*q.loss.reorder, q.rtt.smoothed/4), max(q.rtt.smoothed, initialReorder))
	}
	q.acknowledge(now, acked, r)

	switch {
	case p.Syndrome.IsACK():
	case p.Syndrome.IsRNR():
		q.cfg.Counters.RNRNAKsReceived++
		q.notReady(now, p.Syndrome)
	case p.Syndrome == roce.NAKSequence:
		q.cfg.Counters.SequenceNAKsReceived++
		if r.length == 0 {
			q.sequenceError(now)
		}
	default:
		q.fail(fmt.Errorf("%w with NAK %#x", ErrRemote, uint8(p.Syndrome)))
	}
	return nil
}

// acknowledge retires the oldest packets, and notes that those of r are held.
func (q *QP) acknowledge(now roce.Time, acked int, r run) {
	var d delivery
	f := &q.flight
	for range acked {
		d.add(f.at(0))
		if m := f.pop(); m != nil {
			q.cfg.Pool.Put(m)
		}
	}
	for i := r.offset; i < r.end(); i++ {
		s := f.at(i)
		d.add(s)
		f.set(s, held)
	}
	q.loss.reach = max(q.loss.reach-acked, r.end())

	var rtt time.Duration
	if d.packets > 0 && !d.resent { // else nobody can tell which copy arrived
		rtt = max(now.Sub(d.at), 1)
		q.rtt.sample(rtt)
		q.loss.rtt, q.retry.backoff = rtt, 0
	}
	if acked > 0 || d.packets > 0 {
		q.progress(now, acked > 0)
	}
	if d.packets == 0 {
		return
	}
	q.window.delivered(now, d.packets, d.order, f.order, rtt)
	if q.cfg.Selective {
		q.loss.arrived = max(q.loss.arrived, d.order)
		if q.loss.reach > 0 || d.order == q.loss.probeOrder && f.count > 0 {
			q.loss.checkAt = now // not at once: more NAKs of this reply may follow
		}
	}
}

// detectLoss marks the packets that are overdue, and times the next one to be.
func (q *QP) detectLoss(now roce.Time) {
	l, f := &q.loss, &q.flight
	l.checkAt = roce.Never
	// A resend that seems to have arrived may be its late original, which says
	// nothing of the packets above. A probe is chosen so that it does.
	reach, found := l.reach, false
	if l.arrived == l.probeOrder {
		reach = f.count
	}
	rtt := min(l.rtt, q.rtt.smoothed)
	for i := range reach {
		s := f.at(i)
		if s.state != inFlight || s.order >= l.arrived {
			continue
		}
		due := s.at.Add(rtt + l.reorder)
		// The oldest and the one before a run are surely missing. Any other may
		// be in a run whose NAK was lost, which the next reply will tell again.
		inHole := i+1 < f.count && f.at(i+1).state != held
		if i > 0 && inHole {
			due = due.Add(rtt)
		}
		if now < due {
			l.checkAt = min(l.checkAt, due)
			continue
		}
		f.lose(i)
		q.window.lose(s.order, inHole && !s.resent)
		found = true
	}
	if found {
		l.reorder -= l.reorder / 8
		q.retry.sawLoss(now)
		q.giveUpIfStuck(now)
	}
}

// sequenceError handles a NAK that says no more than where to start again.
func (q *QP) sequenceError(now roce.Time) {
	if q.retry.rewound || q.retry.rnrUntil != roce.Never {
		return // drawn by packets from before the last go-back-N
	}
	q.retry.sawLoss(now)
	if !q.cfg.Selective && !q.spendRetry() {
		return
	}
	q.window.lose(q.flight.at(0).order, false)
	q.rewind()
	q.retry.rewound = true
}

// rewind is go-back-N: all that is in flight is to be sent again.
func (q *QP) rewind() {
	for i := range q.flight.count {
		if q.flight.at(i).state == inFlight {
			q.flight.lose(i)
		}
	}
	q.unasked = 0
	q.retry.timeoutAt = roce.Never
	if q.flight.lost == 0 {
		q.flight.lose(0) // the responder has given up a packet that it held
	}
}
