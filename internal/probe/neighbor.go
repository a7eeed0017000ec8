package probe

import (
	"net/netip"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// identity is the interface that the probe presents. Each check takes a new
// one, with another UD QPN, which a peer must treat as a restart (RFC 4391,
// section 9.4). So no check inherits a connection or a back-off from the last.
type identity struct {
	qpn      roce.QPN
	mtu      int      // the IP MTU that it offers
	firstPSN roce.PSN // that it expects on each connection
	// holding leaves the peer's REQs unanswered, and leaving rejects them.
	holding, leaving bool
	// answer is the peer's reply to this identity's ARP or ND.
	answer *answer
}

type answer struct {
	link   frame.LinkAddr
	overRC bool
}

// Wireshark takes a service ID with bit 16 set for SDP's, so random QPNs stay below that.
const lowestQPN, highestQPN roce.QPN = 0x10, 0xffff

func (s *session) newIdentity() identity {
	// The QPNs next to the peer's are kept for the crossings.
	for !isUnicast(s.nextQPN) || s.peer.QPN != 0 && s.nextQPN+1-s.peer.QPN <= 2 {
		s.nextQPN = lowestQPN + roce.QPN(s.rand.IntN(int(highestQPN/2)))
	}
	qpn := s.nextQPN
	s.nextQPN++
	// The first PSN is far from the wrap, which has its own check.
	return identity{qpn: qpn, mtu: s.MTU, firstPSN: roce.PSN(s.rand.IntN(1 << 23))}
}

// become drops every connection, and introduces the probe to the peer as self.
func (s *session) become(self identity) error {
	s.hangUp(resend)
	s.self = self
	// Linux cannot answer ND before its REQ is accepted.
	if !s.solicit(patience, func() bool { return s.self.answer != nil || s.held() != nil }) {
		return failed("the peer to answer "+s.resolver()+" again", "no reply in %v", patience)
	}
	return nil
}

func (s *session) resolver() string {
	if s.Target.Is4() {
		return "ARP"
	}
	return "ND"
}

func (s *session) linkAddr() frame.LinkAddr {
	return frame.LinkAddr{RC: true, QPN: s.self.qpn, GID: roce.GIDOf(s.Local)}
}

// solicit asks for the target's link address. While its QPN is unknown the
// question is a broadcast: a unicast copy, and one to the group if that fails.
func (s *session) solicit(limit time.Duration, done func() bool) bool {
	qpn, dst := s.peer.QPN, s.Target
	if qpn == 0 {
		qpn, dst = roce.MulticastQPN, frame.SolicitedNode(s.Target)
	}
	question := arpFrame(frame.ARP{Op: frame.ARPRequest, SenderLink: s.linkAddr(), SenderIP: s.Addr, TargetIP: s.Target})
	if s.Target.Is6() {
		question = ndFrame(frame.ND{Src: s.Addr, Dst: dst, Target: s.Target, Link: s.linkAddr()})
	}
	asked := false
	return s.insist(limit, func() {
		s.sendDatagram(s.Peer, qpn, question)
		if asked && qpn == roce.MulticastQPN && s.Group.IsValid() {
			s.sendDatagram(s.Group, qpn, question)
		}
		asked = true
	}, done)
}

func arpFrame(a frame.ARP) []byte { return a.Append(frame.AppendHeader(nil, frame.TypeARP)) }
func ndFrame(n frame.ND) []byte   { return n.Append(frame.AppendHeader(nil, frame.TypeIPv6)) }

func (s *session) sendDatagram(to netip.Addr, qpn roce.QPN, message []byte) {
	path := s.path()
	path.Dst = roce.GIDOf(to)
	s.transmit(path, roce.UD{QPN: s.self.qpn, QKey: s.QKey}.Packet(qpn, message))
}

// receiveFrame takes a message that came by a connection, or by UD if via is
// nil. Most of what a live host says was not asked for, and is ignored.
func (s *session) receiveFrame(message []byte, via *conn) {
	kind, packet, err := frame.Parse(message)
	switch {
	case err != nil:
		s.oddities.note("a message too short for the IPoIB header")
	case kind == frame.TypeARP:
		s.receiveARP(packet, via)
	case kind == frame.TypeIPv6 && frame.IsND(packet):
		s.receiveND(packet, via)
	case kind == frame.TypeOf(packet):
		s.echoes.receive(s.wire.Now(), packet, via)
	default:
		s.oddities.note("a message of EtherType %#04x that holds no such packet", kind)
	}
}

func (s *session) receiveARP(packet []byte, via *conn) {
	a, err := frame.ParseARP(packet)
	switch {
	case err != nil:
		s.oddities.note("ARP that is not in the form of RFC 4391")
	case a.Op == frame.ARPReply && a.SenderIP == s.Target:
		s.self.answer = &answer{a.SenderLink, via != nil}
	case a.Op == frame.ARPRequest && a.TargetIP == s.Addr:
		s.sendDatagram(s.Peer, a.SenderLink.QPN, arpFrame(frame.ARP{
			Op: frame.ARPReply, SenderLink: s.linkAddr(), SenderIP: s.Addr, TargetLink: a.SenderLink, TargetIP: a.SenderIP,
		}))
	}
}

func (s *session) receiveND(packet []byte, via *conn) {
	n, err := frame.ParseND(packet)
	switch {
	case err != nil:
		s.oddities.note("ND that is not valid under RFC 4861")
	case n.Advertisement && n.Solicited && n.Target == s.Target:
		s.self.answer = &answer{n.Link, via != nil}
	case !n.Advertisement && n.Target == s.Addr && !n.Src.IsUnspecified() && s.peer.QPN != 0:
		s.sendDatagram(s.Peer, s.peer.QPN, ndFrame(frame.ND{
			Advertisement: true, Solicited: true, Override: true, Src: s.Addr, Dst: n.Src, Target: s.Addr, Link: s.linkAddr(),
		}))
	}
}

func isUnicast(qpn roce.QPN) bool { return qpn > roce.QP1 && qpn < roce.MulticastQPN }
