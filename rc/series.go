package rc

import "ipoibd/roce"

// The middle packets of a long message only advance the PSN and some byte counts. This
// file does that once for a whole [roce.Series].

// sendSeries sends the middle packets that follow s, a SEND Middle that has just been
// sent without AckReq. It stops before the first that emit would give AckReq.
func (rq *requester) sendSeries(t *burst, s segment) {
	size := s.wireSize(t.overhead)
	length := int(s.length)
	current := &rq.segments.current
	untilAckReq := min(t.window-rq.flight.bytes, t.paced-t.sent, t.window/acksPerWindow-rq.unrequested)
	count := min((untilAckReq-1)/size, (current.rest()-1)/length, rq.span-1-rq.flight.count)
	if count <= 0 {
		return
	}
	count = t.batch.AddSeries(&rq.Path, &t.packet, s.msg.Data[current.offset:][:count*length])
	rq.flight.pushSuccessors(count)
	current.offset += count * length
	rq.segments.sent += count
	rq.unrequested += count * size
	t.sent += count * size
}

// pushSuccessors records the first transmission of count packets that are like the
// newest one, and carry the next parts of its message.
func (f *flight) pushSuccessors(count int) {
	if f.count+count > len(f.ring) {
		f.ring = regrow(f.ring, f.oldest, f.count+count)
	}
	newest := f.at(f.count - 1)
	for i := 1; i <= count; i++ {
		s := f.at(f.count - 1 + i)
		*s = *newest
		s.offset = newest.offset + uint16(i)*newest.length
		s.order = newest.order + uint64(i)
	}
	f.count += count
	f.order += uint64(count)
	f.bytes += count * int(newest.size)
}

// ReceiveSeries may be called after [QP.Receive] has taken p, the last packet that
// reader has returned. If p is in the middle of a message, it also takes the middle
// packets that follow in the train, and returns their number.
func (q *QP) ReceiveSeries(now roce.Time, reader *roce.Reader, p *roce.Packet, ce bool) int {
	r := &q.responder
	a := &r.partial
	inSequence := p.PSN.Add(1) == r.expected && r.held.span == 0 && !r.nakked && r.refused == 0
	if p.Opcode != roce.OpSendMiddle || p.AckReq || !inSequence || a.buffer == nil {
		return 0
	}
	// Receive does not check the length of a duplicate, and p may be one.
	if !r.wellFormed(r.framingOf(p), len(p.Payload)) {
		return 0
	}
	count := reader.ReadSeries(p, a.buffer.Data[a.length:min(cap(a.buffer.Data), r.MaxReceive)])
	if count == 0 {
		return 0
	}
	bytes := count * len(p.Payload)
	a.length += bytes
	r.expected = r.expected.Add(count)
	r.account.progressAt = now
	r.countLoad(now, bytes)
	if ce {
		r.Counters.ECNMarked += uint64(count)
	}
	return count
}
