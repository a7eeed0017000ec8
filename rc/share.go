package rc

import (
	"time"

	"ipoibd/roce"
)

// The QPs of a pool share its limit by dynamic thresholds (Choudhury and Hahne,
// 1998): what one may hold shrinks with what is free, so some always is.
//
//	part of the limit     for
//	the first half        all
//	three eighths more    fast senders, as far as they will soon have delivered what they hold
//	the last eighth       senders, in equal guaranteed parts
//	a quarter more        receivers, half of it kept for messages in sequence
const (
	// maxGuarantee keeps the first senders from taking the parts of later ones.
	maxGuarantee = 4 * MaxMessage
	// fastSender is what a fast one delivers soon. A host can keep only so many busy.
	fastSender = 4 * MaxMessage

	// When receivers run short, those that have made no progress for these times
	// lose their unfinished messages, and their packets out of order. Losing the
	// latter slows a peer badly, so that waits until it has probably gone.
	// A message that only trickles in is lost after the longer time too.
	abandonAfter    = 200 * time.Millisecond
	forgetAfter     = time.Second
	reclaimInterval = 10 * time.Millisecond
)

// sendShare returns how much memory a sender may have queued and unacknowledged,
// if it can deliver so many bytes soon.
func (p *Pool) sendShare(soon int) int {
	guarantee := min(p.limit/8/max(p.senders, 1), maxGuarantee)
	if soon < fastSender {
		soon = 0
	}
	return max(guarantee, p.common()/4, min(soon, p.available()-p.limit/8))
}

// common returns what is free of the first half.
func (p *Pool) common() int { return max(p.available()-p.limit/2, 0) }

// receiveRoom returns how much more all receivers may keep while they wait for packets.
func (p *Pool) receiveRoom() int { return max(p.limit/4-p.receivers.bytes, 0) + p.common() }

// holdShare returns how much one receiver may keep out of order. The first few
// may take much, for a long path needs that; the rest is given out sparingly.
func (p *Pool) holdShare() int {
	room := p.receiveRoom()
	return max(room-p.limit/4, (room-p.limit/8)/4)
}

// receivers are the responders of a pool that keep buffers while they wait for packets.
type receivers struct {
	first     *responder // the rest follow by their accounts
	bytes     int
	reclaimAt roce.Time
}

// receiveAccount is a responder's entry among them.
type receiveAccount struct {
	bytes      int
	prev, next *responder // if bytes is not 0
	movedAt    roce.Time  // of the last packet in sequence, or when it began to wait
	begunAt    roce.Time  // of its oldest unfinished message
}

// update records that r now keeps so many bytes.
func (rs *receivers) update(r *responder, bytes int) {
	a := &r.account
	switch {
	case a.bytes == 0 && bytes > 0:
		if a.prev, a.next = nil, rs.first; a.next != nil {
			a.next.account.prev = r
		}
		rs.first = r
	case a.bytes > 0 && bytes == 0:
		if a.next != nil {
			a.next.account.prev = a.prev
		}
		if a.prev != nil {
			a.prev.account.next = a.next
		} else {
			rs.first = a.next
		}
		a.prev, a.next = nil, nil
	}
	rs.bytes += bytes - a.bytes
	a.bytes = bytes
}

// reclaim takes buffers from stalled responders, on behalf of one that lacks them.
func (rs *receivers) reclaim(now roce.Time, needy *responder) {
	if now < rs.reclaimAt {
		return
	}
	rs.reclaimAt = now.Add(reclaimInterval)
	for next := rs.first; next != nil; {
		r := next
		next = r.account.next // before r leaves the list
		waited, age := now.Sub(r.account.movedAt), now.Sub(r.account.begunAt)
		if r != needy && (waited >= abandonAfter || age >= forgetAfter) {
			r.release(waited >= forgetAfter)
		}
	}
}
