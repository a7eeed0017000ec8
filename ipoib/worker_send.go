package ipoib

import (
	"ipoibd/internal/frame"
	"ipoibd/rc"
	"ipoibd/roce"
)

const (
	// copyBelow is the size under which a packet is copied out of the read
	// buffer, so that it does not tie up a full-size one until it is acknowledged.
	copyBelow = 16 << 10
	// quantum is how many bytes one connection sends before the next has its turn.
	quantum = rc.MaxMessage
	// datagramBudget is how many IP datagrams may go ahead of the connections in one batch.
	datagramBudget = 128
)

// Buffer returns where to read the next packet from a TUN.
func (w *Worker) Buffer() []byte { return w.buffer.Data[frame.HeaderLen:] }

// Send takes the IP packet in the first n bytes of [Worker.Buffer].
func (w *Worker) Send(now roce.Time, link, n int) {
	l, packet := w.device.links[link], w.Buffer()[:n]
	ip, err := frame.ParseIP(packet)
	if err != nil {
		w.CountDrop(link, dropBadPacket, 1)
		return
	}
	f := w.flowOf(w.flows.Hash(&ip, packet))
	m := w.takeBuffer(frame.HeaderLen + ip.Len)
	if m == nil {
		w.CountDrop(link, dropOutputFull, 1)
		return
	}
	frame.AppendHeader(m.Data[:0], ip.Type)
	m.Flow = uint32(f)

	if c := w.shortcut(now, l, &ip, f); c != nil {
		c.send(now, m)
	} else if w.diverting = true; !w.setAside(chore{kind: choreOutput, link: l, message: m}) {
		w.CountDrop(link, dropOutputFull, 1)
	}
}

// takeBuffer returns the first n bytes of the read buffer as a message of their own, or nil.
func (w *Worker) takeBuffer(n int) *rc.Message {
	if n < copyBelow {
		return clone(w.pool, w.buffer.Data[:n])
	}
	m, fresh := w.buffer, w.pool.Get(rc.MaxMessage)
	if fresh == nil {
		return nil
	}
	w.buffer, m.Data = fresh, m.Data[:n]
	return m
}

// shortcut returns the connection for a packet, if w can send it there unaided.
func (w *Worker) shortcut(now roce.Time, l *link, ip *frame.IP, f flow) *conn {
	hop, unicast := l.routes.nextHop(ip.Dst)
	if !unicast || w.diverting {
		return nil
	}
	n := l.neighbors.byIP[hop]
	if n == nil || n.peer == nil || now >= n.recheck {
		return nil
	}
	s := &n.peer.slots[f.slot()]
	if c := s.current; c != nil && c == s.target && c.worker == w && ip.Len <= c.mtu() {
		return c
	}
	return nil
}

// send takes a message from the pool of c's worker.
func (c *conn) send(now roce.Time, m *rc.Message) {
	c.used = now
	c.qp.Send(now, m)
	c.worker.schedule(c)
}

// schedule gives c a turn in Transmit.
func (w *Worker) schedule(c *conn) {
	if !c.ready {
		c.ready = true
		w.round.push(c)
	}
}

// Transmit fills b, and reports whether there is more to send once b is empty again.
func (w *Worker) Transmit(now roce.Time, b *roce.Batch) (more bool) {
	w.transmitDatagrams(&w.signals, b, maxDatagrams)
	w.transmitDatagrams(&w.datagrams, b, datagramBudget)
	for w.round.len() > 0 {
		c := *w.round.front()
		sent, more := c.transmit(now, b)
		if more && !sent {
			break // the batch is full, and c keeps its place
		}
		w.round.pop()
		if c.ready = false; more {
			w.schedule(c)
		}
	}
	return w.hasOutput()
}

func (c *conn) transmit(now roce.Time, b *roce.Batch) (sent, more bool) {
	if c.closed {
		return false, false
	}
	w, l := c.worker, c.peer.link
	packetsBefore, bytesBefore := b.Added()
	more = c.qp.Transmit(now, b, quantum)
	packets, bytes := b.Added()
	w.tallies[l.index].transmitted(packets-packetsBefore, bytes-bytesBefore)
	w.timers.set(c, c.qp.Deadline())
	// Only now: a queue pair that fails may have a last NAK to send.
	if !more && !c.failed && c.qp.Err() != nil {
		c.failed = true
		w.chores.push(chore{kind: choreFailure, link: l, conn: c})
	}
	return packets > packetsBefore, more
}
