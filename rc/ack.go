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
	arrived   uint64        // order of the latest transmission known to have arrived
	reach     int           // packets from the oldest to the highest that is held
	tailOrder uint64        // order of the last tail resend
	rtt       time.Duration // of the latest packet that was sent only once
	reorder   time.Duration // the extra time, for packets that are only late
	checkAt   roce.Time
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

func (rq *requester) receiveAck(now roce.Time, p *roce.Packet) error {
	// An ACK includes its PSN. A NAK acknowledges all before its own.
	acked := p.PSN.Sub(rq.flight.oldest)
	unsent := acked >= rq.flight.count
	if p.Syndrome.IsACK() {
		acked++
	}
	var r run
	if rq.Selective && p.Syndrome == roce.NAKSequence {
		r = decodeRun(p.MSN)
	}
	switch {
	case acked < 0:
		return nil // overtaken by a later one
	case unsent || acked+r.end() > rq.flight.count || (r.offset == 0) != (r.length == 0):
		return ErrBadAck
	}
	// An ACK without news reports a duplicate. Unless a tail resend explains it,
	// we took a late packet for a lost one, and should wait longer next time.
	if p.Syndrome.IsACK() && acked == 0 && rq.loss.arrived > rq.loss.tailOrder {
		rq.loss.reorder = min(max(2*rq.loss.reorder, rq.rtt.smoothed/4), max(rq.rtt.smoothed, initialReorder))
	}
	rq.acknowledge(now, acked, r)

	switch {
	case p.Syndrome.IsACK():
	case p.Syndrome.IsRNR():
		rq.Counters.RNRNAKsReceived++
		rq.notReady(now, p.Syndrome)
	case p.Syndrome == roce.NAKSequence:
		rq.Counters.SequenceNAKsReceived++
		if r.length == 0 {
			rq.sequenceError(now)
		}
	default:
		rq.fail(fmt.Errorf("%w with NAK %#x", ErrRemote, uint8(p.Syndrome)))
	}
	return nil
}

// acknowledge retires the oldest packets, and notes that those of r are held.
func (rq *requester) acknowledge(now roce.Time, acked int, r run) {
	var d delivery
	f := &rq.flight
	for range acked {
		d.add(f.at(0))
		if m := f.pop(); m != nil {
			rq.release(m)
		}
	}
	for i := r.offset; i < r.end(); i++ {
		s := f.at(i)
		d.add(s)
		f.set(s, held)
	}
	rq.loss.reach = max(rq.loss.reach-acked, r.end())

	var rtt time.Duration
	if d.packets > 0 && !d.resent { // else nobody can tell which copy arrived
		rtt = max(now.Sub(d.at), 1)
		rq.rtt.sample(rtt)
		rq.loss.rtt, rq.retry.backoff = rtt, 0
	}
	if acked > 0 || d.packets > 0 {
		rq.progress(now, acked > 0)
	}
	if d.packets == 0 {
		return
	}
	rq.window.delivered(now, d.packets, d.order, f.order, rtt, rq.rtt.smoothed)
	if rq.Selective {
		rq.loss.arrived = max(rq.loss.arrived, d.order)
		if rq.loss.reach > 0 || d.order == rq.loss.tailOrder && f.count > 0 {
			rq.loss.checkAt = now // not at once: more NAKs of this reply may follow
		}
	}
}

// detectLoss marks the packets that are overdue, and times the next one to be.
func (rq *requester) detectLoss(now roce.Time) {
	l, f := &rq.loss, &rq.flight
	l.checkAt = roce.Never
	// Packets above the highest that is held may still be on their way, even if a
	// later resend seems to have arrived: that may have been its original. Only a
	// tail resend, whose original was the last packet sent, speaks for them all.
	reach, found := l.reach, false
	if l.arrived == l.tailOrder {
		reach = f.count
	}
	rtt := min(l.rtt, rq.rtt.smoothed)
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
		rq.window.lose(s.order, inHole && !s.resent)
		found = true
	}
	if found {
		l.reorder -= l.reorder / 8
		rq.retry.sawLoss(now)
		rq.giveUpIfStuck(now)
	}
}

// sequenceError handles a NAK that says no more than where to start again.
func (rq *requester) sequenceError(now roce.Time) {
	if rq.retry.rewound || rq.retry.rnrUntil != roce.Never {
		return // drawn by packets from before the last go-back-N
	}
	rq.retry.sawLoss(now)
	if !rq.Selective && !rq.spendRetry() {
		return
	}
	rq.window.lose(rq.flight.at(0).order, false)
	rq.rewind()
	rq.retry.rewound = true
}

// rewind is go-back-N: all that is in flight is to be sent again.
func (rq *requester) rewind() {
	for i := range rq.flight.count {
		if rq.flight.at(i).state == inFlight {
			rq.flight.lose(i)
		}
	}
	rq.unasked = 0
	rq.retry.timeoutAt = roce.Never
	if rq.flight.lost == 0 {
		rq.flight.lose(0) // the responder has given up a packet that it held
	}
}
