package ipoib

import (
	"ipoibd/cm"
	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// The control plane's way in: datagrams, and what else a worker cannot hand
// straight to the TUN.

// receiveDatagram takes a UD packet that link.accept has let in.
func (l *link) receiveDatagram(now roce.Time, from cm.Peer, packet *roce.Packet) {
	// An interface that is down is silent, once it has closed its connections.
	if !l.up && len(l.cm.Status(from).Connections) == 0 {
		l.drop(dropInputDown)
		return
	}
	p := l.peerFor(now, from)
	if p == nil {
		l.drop(dropTableFull)
		return
	}
	p.hear(now)
	if packet.DestQPN != roce.QP1 {
		if packet.SrcQPN != p.qpn {
			p.doubted = now // it may have restarted with another (RFC 4391, section 9.4)
		}
		p.receiveFrame(now, packet.Payload, packet.SrcQPN)
		return
	}
	if err := l.cm.Receive(now, from, p.acceptablePathMTU(), packet.Payload); err != nil {
		l.drop(reasonFor(err, dropBadMAD))
	}
	if !l.up {
		// The engine must hear the answers to its DREQs, but may keep nothing new.
		l.cm.Disconnect(now, from, errInterfaceDown)
	}
	l.serveCM(now)
}

// receiveFrame takes a message from the interface whose UD queue pair is qpn.
func (p *peer) receiveFrame(now roce.Time, message []byte, qpn roce.QPN) {
	l := p.link
	kind, packet, err := frame.Parse(message)
	switch {
	case !l.running():
		l.drop(dropInputDown)
	case err != nil:
		l.drop(dropBadFrame)
	case isForTUN(message):
		l.deliver(message)
	case kind == frame.TypeARP:
		p.receiveARP(now, packet)
	case kind == frame.TypeIPv6:
		p.receiveND(now, packet, qpn)
	default:
		l.drop(dropBadFrame)
	}
}

// isForTUN reports whether a message holds an IP packet of the type that it
// claims, and one that the link does not consume itself.
func isForTUN(message []byte) bool {
	kind, packet, err := frame.Parse(message)
	return err == nil && kind != 0 && kind == frame.TypeOf(packet) && (kind == frame.TypeIPv4 || !frame.IsND(packet))
}

// deliver queues a copy of a frame for the TUN.
func (l *link) deliver(message []byte) {
	pool := l.device.pool
	if m := clone(pool, message); m != nil {
		l.device.workers[0].deliver(delivery{link: l.index, message: m, pool: pool})
	} else {
		l.drop(dropInputFull)
	}
}
