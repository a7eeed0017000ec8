package cm

import (
	"slices"

	"ipoibd/internal/mad"
	"ipoibd/internal/qpn"
	"ipoibd/roce"
)

// remnant is a connection in time-wait, or a REQ that lost a crossing. It keeps
// its numbers out of use, and a late copy of its REQ from looking new.
type remnant struct {
	until               roce.Time
	transaction         uint64
	localID, remoteID   mad.CommID
	localQPN, remoteQPN roce.QPN
	// reason is what such a copy is told.
	reason mad.Reason
	lane   uint8
}

// remember starts a time-wait. Cutting one short at a bound costs only a needless
// exchange: a late REQ then gets a REP, which its sender rejects.
func (e *Engine) remember(now roce.Time, p *peer, r remnant) {
	use := &e.lanes[r.lane]
	if use.waiting >= maxWaitingPerLane {
		return
	}
	if len(p.waiting) >= maxWaitingPerPeer {
		e.release(p)
	}
	use.waiting++
	if r.localQPN != 0 {
		e.byQPN[r.localQPN] = nil
	}
	r.until = now.Add(timeWait)
	p.waiting = append(p.waiting, r)
}

func (e *Engine) expire(now roce.Time, p *peer) {
	for len(p.waiting) > 0 && p.waiting[0].until <= now {
		e.release(p)
	}
}

// release ends a peer's oldest time-wait.
func (e *Engine) release(p *peer) {
	r := p.waiting[0]
	e.lanes[r.lane].waiting--
	delete(e.byQPN, r.localQPN)
	if p.waiting = p.waiting[1:]; len(p.waiting) == 0 {
		p.waiting = nil
	}
}

// remnantOf returns what an earlier copy of req left, or nil. It asks more than
// the communication ID to match, for the sake of peers that reuse one.
func (p *peer) remnantOf(req *mad.REQ) *remnant {
	for i := range p.waiting {
		if r := &p.waiting[i]; r.remoteID == req.LocalCommID && r.transaction == req.TransactionID && r.remoteQPN == req.QPN {
			return r
		}
	}
	return nil
}

func (p *peer) inTimeWait(local mad.CommID) bool {
	return local != 0 && slices.ContainsFunc(p.waiting, func(r remnant) bool { return r.localID == local })
}

// freeCommID draws an ID that the peer cannot take for another. Messages are
// only ever looked up among their sender's connections.
func (e *Engine) freeCommID(p *peer) mad.CommID {
	for {
		id := mad.CommID(e.random.Uint64())
		if id != 0 && p.byLocalID(id) == nil && !p.inTimeWait(id) {
			return id
		}
	}
}

// freeQPN goes round a lane's QPNs, so that each rests as long as it can.
func (e *Engine) freeQPN(p *peer, lane int) (roce.QPN, bool) {
	use := &e.lanes[lane]
	for range qpn.Serials {
		use.nextSerial++
		q := qpn.Make(e.config.QPNPrefix, use.nextSerial, p.steer+lane)
		if _, taken := e.byQPN[q]; !taken && qpn.IsUnicast(q) && q != e.config.QPN {
			return q, true
		}
	}
	return 0, false
}
