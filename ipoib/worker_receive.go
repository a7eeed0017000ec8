package ipoib

import (
	"slices"

	"ipoibd/internal/frame"
	"ipoibd/rc"
	"ipoibd/roce"
)

// maxDeliveries bounds the packets that wait for [Worker.NextPacket].
const maxDeliveries = 16384

// delivery is a frame on its way to the TUN.
type delivery struct {
	link    int
	message *rc.Message
	pool    *rc.Pool
}

// Receive takes a train from the network, and keeps no reference to it.
func (w *Worker) Receive(now roce.Time, t *roce.Train) {
	var c *conn // a train's packets nearly always share one
	p := &w.packet
	for w.reader.Reset(t); w.reader.More(); {
		if err := w.reader.Next(p); err != nil {
			w.stray(&t.Path).drops[reasonFor(err, dropMalformed)]++
			continue
		}
		if p.Opcode.IsUD() {
			w.receiveDatagram(&t.Path, p)
			continue
		}
		if c == nil || c.LocalQPN != p.DestQPN {
			if c = w.connFor(now, &t.Path, p); c == nil {
				continue
			}
		}
		tally := &w.tallies[c.peer.link.index]
		if c.Extended && !w.reader.Batched() {
			tally.drops[dropICRC]++
			continue
		}
		tally.received(p)
		if ce := t.Path.Class.ECN() == roce.CE; c.worker == w {
			c.receive(now, p, ce)
		} else {
			w.setAsidePacket(chore{kind: choreMisdirected, link: c.peer.link, conn: c, ce: ce}, p)
		}
	}
}

// stray returns the tally for a packet that no link has taken.
func (w *Worker) stray(path *roce.Path) *tally {
	if e := w.device.gids[path.Index]; e != nil && len(e.Links) > 0 {
		return &w.tallies[e.Links[0]]
	}
	return &w.tallies[0]
}

// refuse counts a well-formed packet that no link wants.
func (w *Worker) refuse(path *roce.Path, p *roce.Packet, reason DropReason) {
	e := w.device.gids[path.Index]
	if e == nil || !slices.ContainsFunc(w.device.links, func(l *link) bool { return l.admits(e, path.Src) }) {
		reason = dropNotAllowed
	}
	t := w.stray(path)
	t.received(p)
	t.drops[reason]++
}

// connFor returns the connection that p is for, if it came by that
// connection's own GID, and so its VLAN, from its own peer.
func (w *Worker) connFor(now roce.Time, path *roce.Path, p *roce.Packet) *conn {
	switch c := w.device.conns[p.DestQPN]; {
	case c == nil:
		w.refuse(path, p, dropUnknownQP)
		w.noteOrphan(now, path, p)
	case path.Index != c.path.Index || path.Src != c.path.Dst || path.Dst != c.path.Src:
		w.refuse(path, p, dropWrongPath)
	default:
		return c
	}
	return nil
}

func (c *conn) receive(now roce.Time, p *roce.Packet, ce bool) {
	w, l := c.worker, c.peer.link
	w.schedule(c)
	if err := c.qp.Receive(now, p, ce); err != nil {
		w.CountDrop(l.index, reasonFor(err, dropInvalidRequest), 1)
		return
	}
	c.heard = now
	if !c.confirmed {
		c.confirmed = w.setAside(chore{kind: choreFirstData, link: l, conn: c})
	}
	for m := c.qp.Next(); m != nil; m = c.qp.Next() {
		c.used = now
		if isForTUN(m.Data) {
			w.deliver(delivery{link: l.index, message: m, pool: w.pool})
		} else if !w.setAside(chore{kind: choreFrame, link: l, conn: c, message: m}) {
			w.CountDrop(l.index, dropInputFull, 1)
		}
	}
}

// receiveDatagram offers p to each link's queue pair of that number. Strangers
// are turned away here, so that they never stop the other workers.
func (w *Worker) receiveDatagram(path *roce.Path, p *roce.Packet) {
	reason := dropUnknownQP
	for _, l := range w.device.links {
		qp := l.ud
		if p.DestQPN == roce.QP1 {
			qp = l.qp1
		} else if p.DestQPN != qp.QPN && p.DestQPN != roce.MulticastQPN {
			continue
		}
		completion, err := qp.Receive(&w.reader, p)
		if err != nil {
			reason = reasonFor(err, reason)
			continue
		}
		from, refusal, ok := l.accept(&completion)
		if !ok {
			reason = refusal
			continue
		}
		w.tallies[l.index].received(p)
		w.setAsidePacket(chore{kind: choreDatagram, link: l, from: from}, p)
		return
	}
	w.refuse(path, p, reason)
}

func (w *Worker) deliver(d delivery) {
	if w.deliveries.len() >= maxDeliveries {
		w.CountDrop(d.link, dropInputFull, 1)
		d.pool.Put(d.message)
		return
	}
	w.deliveries.push(d)
}

// NextPacket returns the next IP packet to write to a link's TUN. It is valid
// until the next call, and the caller may change it.
func (w *Worker) NextPacket() (link int, packet []byte, ok bool) {
	if d := w.delivered; d.message != nil {
		d.pool.Put(d.message)
	}
	if w.delivered, ok = w.deliveries.pop(); !ok {
		return 0, nil, false
	}
	return w.delivered.link, w.delivered.message.Data[frame.HeaderLen:], true
}
