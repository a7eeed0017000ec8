package ipoib

import (
	"ipoibd/rc"
	"ipoibd/roce"
)

// maxDatagrams bounds each of the two queues of datagrams. The link's own
// signals have theirs, so that a flood of IP datagrams cannot crowd them out.
const maxDatagrams = 4096

// datagram is a UD SEND that waits for the first worker.
type datagram struct {
	link    int
	from    roce.UD
	qpn     roce.QPN
	message *rc.Message
	// It takes the path one, or a copy takes each of many.
	one  roce.Path
	many []roce.Path
}

func (p *peer) datagram(qpn roce.QPN) datagram {
	return datagram{from: p.link.ud, qpn: qpn, one: p.link.device.path(p.gid, 0, p.key.Remote)}
}

// signal sends p a frame of the link's own.
func (p *peer) signal(payload []byte) { p.signalAt(p.qpn, payload) }

func (p *peer) signalAt(qpn roce.QPN, payload []byte) {
	if qpn == 0 {
		qpn = roce.MulticastQPN
	}
	p.link.signal(p.datagram(qpn), payload)
}

// signal queues a CM, ARP or ND message.
func (l *link) signal(d datagram, payload []byte) {
	l.enqueue(&l.device.workers[0].signals, d, payload)
}

// post queues a frame with an IP packet.
func (l *link) post(d datagram, payload []byte) {
	l.enqueue(&l.device.workers[0].datagrams, d, payload)
}

func (l *link) enqueue(q *fifo[datagram], d datagram, payload []byte) {
	if q.len() < maxDatagrams {
		d.link, d.message = l.index, clone(l.device.pool, payload)
	}
	if d.message == nil {
		l.drop(dropOutputFull)
		return
	}
	q.push(d)
}

// transmitDatagrams moves up to budget packets from q to the batch.
func (w *Worker) transmitDatagrams(q *fifo[datagram], b *roce.Batch, budget int) {
	for ; budget > 0 && q.len() > 0; budget-- {
		d := q.front()
		path := d.one
		if len(d.many) > 0 {
			path = d.many[0]
		}
		path.Class = w.device.class()
		packet := d.from.Packet(d.qpn, d.message.Data)
		if !b.Add(&path, &packet) {
			return
		}
		w.tallies[d.link].transmitted(1, packet.Len())
		if len(d.many) > 1 {
			d.many = d.many[1:]
			continue
		}
		w.device.pool.Put(d.message)
		q.pop()
	}
}
