package ipoib

import "slices"

// A flow hashes to one of Config.Connections slots, and a slot leads to one
// connection, so that a flow's packets stay in order.
//
// While a slot's own lane is missing it borrows the next. It moves back only
// when the borrowed connection has nothing left to deliver.
type slot struct {
	current *conn // where its last packet went
	target  *conn // where its packets belong
}

// flow is a flow's hash, with its slot in the top four bits.
type flow uint32

const slotShift = 28

func (f flow) slot() int { return int(f >> slotShift) }

// flowOf picks among the slots whose lanes belong to w, so that a packet
// normally leaves by the worker that read it. The kernel keeps a flow to one
// TUN queue, and so to one worker.
func (w *Worker) flowOf(hash uint32) flow {
	slots, workers := w.device.config.Connections, len(w.device.workers)
	own := uint32((slots - w.index + workers - 1) / workers)
	slot := uint32(w.index) + uint32(workers)*(hash>>16*own>>16)
	return flow(slot<<slotShift | hash&(1<<slotShift-1))
}

// assignSlots follows a change in p's connections.
func (p *peer) assignSlots() {
	for i := range p.slots {
		s := &p.slots[i]
		s.target = nil
		if s.current != nil && s.current.closed {
			s.current = nil
		}
		nearest := maxLanes
		for _, c := range slices.Backward(p.conns) { // of equals, the newest
			if !c.established || c.ReceiveOnly {
				continue
			}
			lanes := max(c.Lanes, 1)
			if distance := (c.Lane - i%lanes + lanes) % lanes; distance < nearest {
				s.target, nearest = c, distance
			}
		}
	}
}

// conn returns the connection for the slot's next packet, or nil.
func (s *slot) conn() *conn {
	if s.current == nil || s.current.qp.Idle() {
		s.current = s.target
	}
	return s.current
}
