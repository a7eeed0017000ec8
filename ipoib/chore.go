package ipoib

import (
	"ipoibd/cm"
	"ipoibd/rc"
	"ipoibd/roce"
)

// maxChores bounds what a worker sets aside between two calls of Control. The
// failure of a connection is let past it, since each fails only once.
const maxChores = 8192

type choreKind uint8

const (
	choreOutput      choreKind = iota // message, from the TUN, needs more than a shortcut
	choreDatagram                     // packet is a datagram from an admitted peer
	choreMisdirected                  // packet is for conn, which is another worker's
	choreFrame                        // message came by conn, but is not for the TUN
	choreFirstData                    // conn has received, which stands in for an RTU
	choreStall                        // conn makes no progress
	choreOrphan                       // packet names a queue pair that does not exist
	choreFailure                      // conn's queue pair has failed
)

// chore is something that a worker leaves to the control plane.
type chore struct {
	kind    choreKind
	ce      bool
	link    *link
	conn    *conn
	from    cm.Peer
	packet  roce.Packet
	message *rc.Message // from the worker's pool; it backs packet's payload
}

// setAside queues c, or frees its message and reports false.
func (w *Worker) setAside(c chore) bool {
	if w.chores.len() < maxChores {
		w.chores.push(c)
		return true
	}
	if c.message != nil {
		w.pool.Put(c.message)
	}
	return false
}

// setAsidePacket queues c with a copy of p.
func (w *Worker) setAsidePacket(c chore, p *roce.Packet) {
	if c.message = clone(w.pool, p.Payload); c.message != nil {
		c.packet = *p
		c.packet.Opaque, c.packet.Payload = nil, c.message.Data
	}
	if c.message == nil || !w.setAside(c) {
		w.CountDrop(c.link.index, dropInputFull, 1)
	}
}

func (w *Worker) doChores(now roce.Time) {
	for c, ok := w.chores.pop(); ok; c, ok = w.chores.pop() {
		c.do(now)
		if c.message != nil {
			w.pool.Put(c.message)
		}
	}
	w.diverting = false
}

func (c *chore) do(now roce.Time) {
	l := c.link
	if c.conn != nil && c.conn.closed {
		if c.message != nil {
			l.drop(dropUnknownQP)
		}
		return
	}
	switch c.kind {
	case choreOutput:
		l.output(now, outbound{data: c.message.Data, flow: flow(c.message.Flow)})
	case choreDatagram:
		l.receiveDatagram(now, c.from, &c.packet)
	case choreMisdirected:
		c.conn.receive(now, &c.packet, c.ce)
	case choreFrame:
		c.conn.peer.receiveFrame(now, c.message.Data, c.conn.peer.qpn)
	case choreFirstData:
		l.cm.Confirm(now, c.conn.LocalQPN)
		l.serveCM(now)
	case choreStall:
		c.conn.peer.suspectPath(now, c.conn.PathMTU)
		if c.conn.forsaken(now) {
			l.cm.Fail(now, c.conn.LocalQPN, errSuperseded)
			l.serveCM(now)
		}
	case choreOrphan:
		l.disown(now, c.from, c.packet.DestQPN)
	case choreFailure:
		p := c.conn.peer
		p.doubted = now
		p.suspectPath(now, c.conn.PathMTU)
		l.cm.Fail(now, c.conn.LocalQPN, c.conn.qp.Err())
		l.serveCM(now)
	}
}
