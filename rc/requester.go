package rc

import "ipoibd/roce"

// burst is the state of one call of transmitData.
type burst struct {
	now    roce.Time
	batch  *roce.Batch
	packet roce.Packet
	sent   int // bytes on the wire
	paced  int // how many the pacer allows
	window int
}

// transmitData sends probes, then lost packets, then new ones.
func (q *QP) transmitData(now roce.Time, b *roce.Batch, quantum int) (more bool) {
	if q.retry.rnrUntil != roce.Never || !q.retry.probe && !q.hasData() {
		return false
	}
	q.window.wake(now)
	q.dcqcn.advance(now, q.cfg.MaxRate)
	rate := q.paceRate()
	t := burst{
		now:    now,
		batch:  b,
		packet: roce.Packet{PKey: q.cfg.PKey, DestQPN: q.cfg.RemoteQPN},
		paced:  q.pacer.allowance(now, rate),
		window: q.window.limit(),
	}
	wasIdle, resent := q.flight.count == 0, q.cfg.Counters.Retransmitted
	more = q.fill(&t, quantum)

	q.pacer.spend(now, rate, t.sent, q.hasData())
	if t.sent > 0 {
		q.dcqcn.sent(now, t.sent)
		q.armTimeout(now, wasIdle, resent != q.cfg.Counters.Retransmitted)
		if len(q.flight.ring) > keptRing {
			q.scheduleTrim(now)
		}
	}
	return more
}

func (q *QP) hasData() bool { return q.flight.lost > 0 || q.current != nil || q.queue.len > 0 }

func (q *QP) fill(t *burst, quantum int) (more bool) {
	if q.retry.probe && !q.sendProbe(t) {
		return true
	}
	for q.hasData() {
		// Stop only after a packet with AckReq, or no answer would come.
		if q.unasked == 0 {
			// The oldest packet holds up all delivery, so its repair does not wait.
			if q.flight.bytes >= t.window && q.flight.at(0).state != lost {
				q.window.limited = true
				return false
			}
			if t.sent >= t.paced {
				return false
			}
		}
		var fits bool
		switch {
		case q.flight.lost == 0 && q.flight.count >= q.span:
			return false
		case t.sent >= max(quantum, 1):
			return true
		case q.flight.lost > 0:
			// Each repair asks for an answer. A go-back-N asks like new data.
			fits = q.resend(t, q.flight.nextLost(), q.cfg.Selective || q.flight.lost == 1)
		default:
			fits = q.sendNew(t)
		}
		if !fits {
			return true
		}
	}
	return false
}

// sendNew sends the next message, or more of the current one, as far as the
// next packet with AckReq. It reports false if the batch is full.
func (q *QP) sendNew(t *burst) bool {
	if q.current == nil {
		q.current, q.offset = q.queue.pop(t.now), 0
	}
	for m := q.current; ; {
		size, last := q.segment(t, m, q.offset, q.flight.count)
		if !q.emit(t, size, last || q.flight.count+1 >= q.span) {
			return false
		}
		q.flight.push(t.now, m, q.offset, size, last)
		q.offset += q.mtu
		if last {
			q.current = nil
			q.cfg.Counters.MessagesSent++
		}
		if q.unasked == 0 {
			return true
		}
	}
}

func (q *QP) resend(t *burst, i int, ask bool) bool {
	s := q.flight.at(i)
	size, last := q.segment(t, s.msg, int(s.offset), i)
	if !q.emit(t, size, ask || last) {
		return false
	}
	q.flight.resend(t.now, s)
	q.cfg.Counters.Retransmitted++
	return true
}

// sendProbe resends the latest packet, whatever the window and the pacer say.
// Whichever copy arrives, the answer shows the fate of all the others. Should
// that not help, the oldest goes too: all waits for it, and it needs no spare buffer.
func (q *QP) sendProbe(t *burst) bool {
	i := q.flight.latest()
	stuck := q.retry.unanswered || q.retry.attempts >= giveUpAttempts
	if stuck && i != 0 && !q.resend(t, 0, true) || !q.resend(t, i, true) {
		return false
	}
	q.retry.probe, q.retry.unanswered, q.loss.probeOrder = false, true, q.flight.order
	return true
}

// segment makes t.packet the packet of m at offset, with the PSN of index i.
func (q *QP) segment(t *burst, m *Message, offset, i int) (size int, last bool) {
	p, rest := &t.packet, m.Data[offset:]
	last = len(rest) <= q.mtu
	switch {
	case !last && offset > 0:
		p.Opcode, p.Payload = roce.OpSendMiddle, rest[:q.mtu]
	case !last:
		p.Opcode, p.Payload = roce.OpSendFirst, rest[:q.mtu]
	case offset > 0:
		p.Opcode, p.Payload = roce.OpSendLast, rest
	default:
		p.Opcode, p.Payload = roce.OpSendOnly, rest
	}
	p.PSN = q.flight.oldest.Add(i)
	return len(p.Payload) + q.overhead, last
}

// emit adds t.packet to the batch. It also asks for an ACK when the packet fills
// the window or the pacer's burst, and four times per window, to keep it sliding.
func (q *QP) emit(t *burst, size int, ask bool) bool {
	ask = ask || q.flight.bytes+size >= t.window || t.sent+size >= t.paced || q.unasked+size >= t.window/4
	t.packet.AckReq = ask
	if !t.batch.Add(&q.cfg.Path, &t.packet) {
		return false
	}
	t.sent += size
	if q.unasked += size; ask {
		q.unasked = 0
	}
	return true
}

// rateLimit returns the lower of DCQCN's rate and MaxRate, or 0 for none.
func (q *QP) rateLimit() Rate { return lowerRate(q.dcqcn.current, q.cfg.MaxRate) }

func (q *QP) paceRate() Rate { return lowerRate(q.rateLimit(), q.window.paceRate()) }

// lowerRate returns the lower of two limits, where 0 means none.
func lowerRate(a, b Rate) Rate {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}
