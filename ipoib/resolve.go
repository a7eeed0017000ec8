package ipoib

import (
	"net/netip"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// A TUN does no address resolution, so the link speaks ARP and neighbour
// discovery itself. Whatever way a question came, the answer is a datagram
// (RFC 4755, section 7).

func arpFrame(a frame.ARP) []byte { return a.Append(frame.AppendHeader(nil, frame.TypeARP)) }

func ndFrame(n frame.ND) []byte { return n.Append(frame.AppendHeader(nil, frame.TypeIPv6)) }

// question returns the frame that asks who has ip.
func (l *link) question(self frame.LinkAddr, ip netip.Addr, unicast bool) []byte {
	source := l.addresses.sourceFor(ip)
	if ip.Is4() {
		return arpFrame(frame.ARP{Op: frame.ARPRequest, SenderLink: self, SenderIP: source, TargetIP: ip})
	}
	if source.IsUnspecified() {
		// An IPv4 route may have an IPv6 gateway, and from :: this would be a claim.
		source = l.linkLocal.Addr()
	}
	n := frame.ND{Src: source, Dst: frame.SolicitedNode(ip), Target: ip, Link: self}
	if unicast {
		n.Dst = ip
	}
	return ndFrame(n)
}

func (l *link) solicitAll(ip netip.Addr) {
	l.signalAll(func(self frame.LinkAddr) []byte { return l.question(self, ip, false) })
}

// solicit asks p whether it has ip, in a message of at least size bytes.
func (p *peer) solicit(ip netip.Addr, size roce.PathMTU) {
	p.signal(padded(p.link.question(p.self(), ip, true), size))
}

func padded(b []byte, size roce.PathMTU) []byte {
	return append(b, make([]byte, max(int(size)-len(b), 0))...)
}

func (p *peer) receiveARP(now roce.Time, packet []byte) {
	l := p.link
	a, err := frame.ParseARP(packet)
	if err != nil {
		l.drop(dropBadFrame)
		return
	}
	if !p.identify(now, a.SenderLink) {
		return
	}
	ours := l.addresses.byIP[a.TargetIP] != nil
	reply := frame.ARP{SenderLink: p.self(), TargetLink: a.SenderLink, TargetIP: a.SenderIP}
	switch a.Op {
	case frame.ARPRequest:
		if ours {
			reply.Op, reply.SenderIP = frame.ARPReply, a.TargetIP
			p.signal(arpFrame(reply))
		}
	case frame.InARPRequest:
		ours = false // it names no target
		p.greeted(now, a.Greeting)
		reply.Op, reply.SenderIP, reply.Greeting = frame.InARPReply, l.addresses.sourceFor(a.SenderIP), p.greeting()
		reply.Answers = uint16(frame.HeaderLen + len(packet))
		p.signal(arpFrame(reply))
	case frame.InARPReply:
		ours = false
		p.greeted(now, a.Greeting)
		p.answered(now, int(a.Answers))
	case frame.ARPReply:
		p.answered(now, 0)
	default:
		l.drop(dropBadFrame)
		return
	}
	if a.Op == frame.ARPRequest || !p.isSpareFor(a.SenderIP) {
		p.learn(now, a.SenderIP, ours)
	}
}

// isSpareFor reports whether ip is already reached by another path to the same
// daemon as p. Every path answers, and traffic must not hop from one to the next.
func (p *peer) isSpareFor(ip netip.Addr) bool {
	n := p.link.neighbors.byIP[ip]
	return n != nil && n.asked == 0 && n.peer != nil && n.peer != p && n.peer.up &&
		p.greets() && n.peer.told.Instance == p.told.Instance
}

// receiveND takes a packet from the UD queue pair qpn, which stands in for a
// missing link-address option.
func (p *peer) receiveND(now roce.Time, packet []byte, qpn roce.QPN) {
	l := p.link
	n, err := frame.ParseND(packet)
	if err != nil {
		l.drop(dropBadFrame)
		return
	}
	hasLink := n.Link != frame.LinkAddr{}
	if hasLink && !p.identify(now, n.Link) {
		return
	}
	if n.Advertisement {
		p.advertised(now, &n, hasLink)
		return
	}
	if l.addresses.byIP[n.Target] == nil {
		return
	}
	reply := frame.ND{Advertisement: true, Solicited: true, Override: true, Src: n.Target, Dst: n.Src, Target: n.Target, Link: p.self()}
	if n.Src.IsUnspecified() {
		// Only the asker gets it, so that a contested address does not flap in every cache.
		reply.Solicited, reply.Dst = false, frame.AllNodes
	}
	p.signalAt(qpn, ndFrame(reply))
	if hasLink {
		p.learn(now, n.Src, true)
	}
}

// advertised follows RFC 4861, section 7.2.5.
func (p *peer) advertised(now roce.Time, n *frame.ND, hasLink bool) {
	if n.Solicited {
		p.answered(now, 0)
	}
	known := p.link.neighbors.byIP[n.Target]
	switch {
	case p.claim(now, n.Target), n.Solicited && p.isSpareFor(n.Target):
	case known != nil && known.peer == p, hasLink && (n.Override || known == nil || known.peer == nil):
		p.learn(now, n.Target, false)
	}
}
