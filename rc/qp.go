package rc

import (
	"time"

	"ipoibd/roce"
)

// QP is one end of a reliable connection. It is not safe for concurrent use.
type QP struct {
	cfg      Config
	mtu      int // cfg.PathMTU
	overhead int // bytes of headers on each frame
	span     int // most packets between the oldest unacknowledged and the newest
	err      error

	// The requester sends messages: requester.go, ack.go and timeout.go.
	queue   sendQueue
	current *Message // partly sent
	offset  int      // of current's next packet
	unasked int      // bytes sent since the last AckReq
	flight  flight
	loss    lossState
	retry   retryState
	rtt     rttState
	window  window
	dcqcn   reactionPoint
	pacer   pacer

	// The responder receives them: responder.go, reply.go and hold.go.
	responder responder
	notifier  notificationPoint

	trimAt roce.Time // when to see whether grown tables are still needed
}

const (
	// plainSpan is what Linux's Soft-RoCE keeps in flight itself. More would
	// only lengthen each go-back-N.
	plainSpan = 128

	// Ethernet, IP, UDP, BTH and ICRC.
	overheadIPv4 = 14 + 20 + 8 + 12 + 4
	overheadIPv6 = 14 + 40 + 8 + 12 + 4

	trimInterval = 5 * time.Second
)

// New returns a QP that is ready to send and receive.
func New(now roce.Time, cfg Config) *QP {
	if cfg.MaxReceive <= 0 || cfg.MaxReceive > MaxMessage {
		cfg.MaxReceive = MaxMessage
	}
	cfg.DCQCN = cfg.DCQCN.withDefaults()
	q := &QP{cfg: cfg, mtu: int(cfg.PathMTU), overhead: overheadIPv6, span: plainSpan, trimAt: roce.Never}
	if cfg.Path.Dst.Is4() {
		q.overhead = overheadIPv4
	}
	if cfg.Selective {
		q.span = selectiveSpan
	}
	if cfg.Window > 0 {
		q.span = min(q.span, max(cfg.Window/q.mtu, 1))
	}
	q.queue = sendQueue{pool: cfg.Pool, counters: cfg.Counters, mark: cfg.Mark}
	q.flight.oldest = cfg.SendPSN
	q.loss = lossState{reorder: initialReorder, checkAt: roce.Never}
	q.retry = retryState{timeoutAt: roce.Never, rnrUntil: roce.Never}
	q.window = newWindow(now, q.mtu+q.overhead, q.span)
	q.dcqcn.params = &q.cfg.DCQCN
	q.pacer.wakeAt = roce.Never
	q.responder = responder{expected: cfg.ReceivePSN, acked: cfg.ReceivePSN}
	q.notifier.wakeAt = roce.Never
	return q
}

// Send queues m, which now belongs to the QP. An overloaded QP drops messages
// that it has not begun to transmit, and counts them.
func (q *QP) Send(now roce.Time, m *Message) {
	if q.err != nil {
		q.cfg.Counters.DroppedClosed++
		q.cfg.Pool.Put(m)
		return
	}
	q.queue.push(now, m)
	if q.queue.grown() {
		q.scheduleTrim(now)
	}
}

// Receive takes a packet addressed to this QP; ce says that the network marked
// it as congested. The QP keeps no reference to p. An error means that the
// packet was dropped, and is one of this package's or [roce.ErrPKey].
func (q *QP) Receive(now roce.Time, p *roce.Packet, ce bool) error {
	switch {
	case q.err != nil:
		return ErrClosed
	case !q.cfg.PKey.Matches(p.PKey):
		return roce.ErrPKey
	case p.Opcode == roce.OpAcknowledge:
		return q.receiveAck(now, p)
	case p.Opcode == roce.OpCNP:
		q.cfg.Counters.CNPsHandled++
		q.dcqcn.cut(now, q.cfg.MaxRate)
		q.scheduleTrim(now)
		return nil
	case !isRequest(p.Opcode):
		return ErrOpcode
	}
	if ce {
		q.cfg.Counters.ECNMarked++
		q.notifier.owed = true
	}
	return q.receiveRequest(now, p)
}

// Next returns the next message that has arrived whole, or nil. The caller
// puts it back into the pool.
func (q *QP) Next() *Message { return q.responder.whole.pop() }

// Transmit adds about quantum bytes of data to b, as far as the window and the
// pacer allow, and then any acknowledgement or CNP that is owed. It reports
// whether it stopped only for the quantum or for lack of room.
func (q *QP) Transmit(now roce.Time, b *roce.Batch, quantum int) (more bool) {
	if q.err == nil && now >= q.loss.checkAt {
		q.detectLoss(now)
	}
	if q.err == nil {
		more = q.transmitData(now, b, quantum)
	}
	// Following the data, the reply can be the short last packet of its train.
	if q.responder.owed != replyNone && !q.transmitReply(b) {
		more = true
	}
	if q.notifier.owed && !q.transmitCNP(now, b) {
		more = true
	}
	return more
}

// Deadline returns when [QP.Advance] is next due.
func (q *QP) Deadline() roce.Time {
	if q.err != nil {
		return roce.Never
	}
	return min(q.retry.timeoutAt, q.retry.rnrUntil, q.loss.checkAt, q.pacer.wakeAt, q.notifier.wakeAt, q.trimAt)
}

// Advance runs the timers that are due. Afterwards the deadline lies in the
// future, even if Transmit is not called.
func (q *QP) Advance(now roce.Time) {
	if now < q.Deadline() {
		return
	}
	if now >= q.loss.checkAt {
		q.detectLoss(now)
	}
	if now >= q.retry.timeoutAt {
		q.timeout(now)
	}
	if now >= q.trimAt {
		q.trim(now)
	}
	expire(now, &q.retry.rnrUntil)
	expire(now, &q.pacer.wakeAt)
	expire(now, &q.notifier.wakeAt)
}

func expire(now roce.Time, timer *roce.Time) {
	if now >= *timer {
		*timer = roce.Never
	}
}

func (q *QP) scheduleTrim(now roce.Time) { q.trimAt = now.Add(trimInterval) }

// trim frees the tables that a burst has grown, so that an idle QP stays small,
// and lets a rate limit lapse that no sending has brought up to date.
func (q *QP) trim(now roce.Time) {
	q.trimAt = roce.Never
	q.dcqcn.advance(now, q.cfg.MaxRate)
	if !q.Idle() || q.responder.held.span > 0 {
		q.scheduleTrim(now)
		return
	}
	q.flight.ring, q.responder.held.ring = nil, nil
	q.queue.trim()
}

// Err returns why the QP has failed, or nil. A failed QP does nothing more,
// except that Transmit still sends the NAK that tells the peer.
func (q *QP) Err() error { return q.err }

func (q *QP) fail(err error) {
	q.err = err
	q.notifier.owed = false
}

// Idle reports whether nothing is queued or unacknowledged.
func (q *QP) Idle() bool { return q.flight.count == 0 && q.current == nil && q.queue.len == 0 }

// Holds reports whether a message whose Flow&mask equals flow is queued or
// unacknowledged. It looks at them all.
func (q *QP) Holds(flow, mask uint32) bool {
	matches := func(m *Message) bool { return m != nil && m.Flow&mask == flow }
	for i := range q.flight.count {
		if matches(q.flight.at(i).msg) {
			return true
		}
	}
	return matches(q.current) || q.queue.contains(matches)
}

// Stalled returns how long the oldest unacknowledged packet has been the
// oldest, or zero if there is none.
func (q *QP) Stalled(now roce.Time) time.Duration {
	if q.flight.count == 0 {
		return 0
	}
	return now.Sub(q.retry.progressAt)
}

// Tune changes the settings of the same names in [Config].
func (q *QP) Tune(class, cnpClass roce.TrafficClass, maxRate Rate, dcqcn DCQCN) {
	q.cfg.Path.Class, q.cfg.CNPClass = class, cnpClass
	if maxRate != q.cfg.MaxRate {
		q.pacer.forgive()
	}
	q.cfg.MaxRate, q.cfg.DCQCN = maxRate, dcqcn.withDefaults()
}

// Status returns the QP's view of its path.
func (q *QP) Status() Status {
	return Status{RTT: q.rtt.smoothed, Rate: q.rateLimit(), Window: q.window.limit(), Queued: q.queue.bytes}
}

// Close returns all buffers to the pool, except for the messages of which no
// packet was transmitted. Those it hands back, each flow's in order, so that
// another connection can send them.
func (q *QP) Close() []*Message {
	if q.err == nil {
		q.fail(ErrClosed)
	}
	for q.flight.count > 0 {
		if m := q.flight.pop(); m != nil {
			q.abandon(m)
		}
	}
	var unsent []*Message
	if q.current != nil && q.offset == 0 {
		unsent = append(unsent, q.current)
	} else if q.current != nil {
		q.abandon(q.current)
	}
	q.current = nil
	q.responder.close(q.cfg.Pool)
	return q.queue.drain(unsent)
}

func (q *QP) abandon(m *Message) {
	q.cfg.Counters.DroppedClosed++
	q.cfg.Pool.Put(m)
}
