package probe

import (
	"fmt"
	"slices"
	"strings"

	"ipoibd/internal/frame"
	"ipoibd/internal/mad"
	"ipoibd/roce"
)

func checkResolution(s *session) (string, error) {
	s.self = s.newIdentity()
	if !s.solicit(searchLimit, func() bool { return s.self.answer != nil }) {
		hint := fmt.Sprintf("check that the peer runs, has %v, lets %v in, and uses port %d, P_Key %v and Q_Key %v",
			s.Target, s.Local, s.Port, s.PKey, s.QKey)
		if !s.Group.IsValid() {
			hint += " (Linux's driver also needs --group)"
		}
		return "", failed(fmt.Sprintf("an %s reply from %v", s.resolver(), s.Peer), "none in %v: %s", searchLimit, hint)
	}
	link := s.self.answer.link
	switch {
	case !isUnicast(link.QPN):
		return "", failed("a 20-byte link address with a unicast QPN", "%v", link)
	case link.GID.Addr() != s.Peer:
		return "", failed(fmt.Sprintf("the GID %v in the link address", s.Peer), "%v", link.GID)
	}
	s.peer = link
	switch {
	case s.self.answer.overRC && s.linux() && s.Target.Is6():
		return "", departed("the reply over UD", "%v, but over a connection", link)
	case s.self.answer.overRC:
		return "", failed("the reply over UD", "it over a connection")
	}
	return link.String(), nil
}

func checkEcho(s *session) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%d bytes echoed", smallEcho), s.fence(c)
}

// checkEchoSizes tries each amount of padding at each place where the
// sequence of opcodes changes, and at both ends of the range.
func checkEchoSizes(s *session) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	least, mtu := s.echoes.smallest(), int(c.pathMTU)
	var sizes []int
	for _, edge := range []int{least, mtu - frame.HeaderLen, 2*mtu - frame.HeaderLen, 3*mtu - frame.HeaderLen, c.mtu} {
		for size := max(edge-4, least); size <= min(edge+4, c.mtu); size++ {
			sizes = append(sizes, size)
		}
	}
	slices.Sort(sizes)
	sizes = slices.Compact(sizes)
	for _, size := range sizes {
		if _, err := s.ping(c, size); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%d sizes from %d to %d bytes", len(sizes), least, c.mtu), nil
}

// checkSmallerMTU offers a little less than the peer does, and asks in
// fragments for an echo of the peer's full size. Four bytes less also catches a
// peer that forgets that the Receive MTU counts the header.
func checkSmallerMTU(s *session) (string, error) {
	full := s.mtu
	self := s.newIdentity()
	if self.mtu = full - frame.HeaderLen; self.mtu < minMTU || s.Target.Is6() && self.mtu < frame.MinIPv6MTU {
		return "", skipped("an MTU of %d leaves no room for a smaller one", full)
	}
	first := len(s.conns)
	c, err := s.connectAs(self)
	if err != nil {
		return "", err
	}
	// A first reply may be spent on teaching the peer's kernel the MTU.
	for range echoTries {
		e := s.echoes.request(full)
		if err := s.deliver(c, s.fragment(c, e.packet)); err != nil {
			return "", err
		}
		err := s.fence(c)
		longest, offer := s.longest(first).longestMessage, self.mtu+frame.HeaderLen
		switch {
		case longest > offer:
			return "", failed(fmt.Sprintf("no message over the probe's Receive MTU of %d", offer), "one of %d bytes", longest)
		case err != nil:
			return "", err
		case e.damaged:
			return "", failed("fragments that add up to the reply", "other data")
		case e.replies > 0 && e.via == nil:
			return "", skipped("the peer replies by datagram")
		case e.replies > 0:
			return fmt.Sprintf("offered %d; the longest message was %d", offer, longest), nil
		}
	}
	return "", skipped("the peer does not answer an echo that arrives in fragments")
}

// fragment returns the packets that carry an IP packet within c's MTU.
func (s *session) fragment(c *conn, packet []byte) []roce.Packet {
	var packets []roce.Packet
	ip, _ := frame.ParseIP(packet) // the probe built it
	for f, _ := frame.Fragment(&ip, packet, c.mtu, s.rand.Uint32()); f.More(); {
		packets = append(packets, c.segment(ipFrame(f.Append(nil)))...)
	}
	return packets
}

// longest sums up what has arrived on the connections from the first on.
func (s *session) longest(first int) (all responder) {
	for _, c := range s.conns[first:] {
		all.longestPacket = max(all.longestPacket, c.longestPacket)
		all.longestMessage = max(all.longestMessage, c.longestMessage)
	}
	return all
}

// keepForAudit keeps the set-up messages that an IPoIB driver wrote, a few of
// each kind. Any REJ but 28 may come from the CM below it.
func (s *session) keepForAudit(m mad.Message) {
	const each = 32
	rej, isREJ := m.(*mad.REJ)
	kind := m.Attribute()
	if kind != mad.AttrREQ && kind != mad.AttrREP && kind != mad.AttrRTU && (!isREJ || rej.Reason != mad.ReasonConsumer) {
		return
	}
	if len(s.setup[kind]) < each {
		s.setup[kind] = append(s.setup[kind], m)
	}
}

func checkPrivateData(s *session) (string, error) {
	var good, blank []string
	for _, kind := range []mad.Attribute{mad.AttrREQ, mad.AttrREP, mad.AttrRTU, mad.AttrREJ} {
		for _, m := range s.setup[kind] {
			p := mad.PrivateOf(m)
			switch {
			case s.linux() && p == (mad.Private{}) && (kind == mad.AttrRTU || kind == mad.AttrREJ):
				blank = append(blank, kind.String())
			case p.QPN != s.peer.QPN:
				return "", failed(fmt.Sprintf("the UD QPN %#x in the %v", s.peer.QPN, kind), "%#x", p.QPN)
			case p.ReceiveMTU < minMTU+frame.HeaderLen && kind != mad.AttrREJ:
				return "", failed(fmt.Sprintf("a usable Receive MTU in the %v", kind), "%d", p.ReceiveMTU)
			default:
				good = append(good, kind.String())
			}
		}
	}
	p := mad.PrivateOf(s.setup[mad.AttrREP][0])
	seen := fmt.Sprintf("QPN %#x and Receive MTU %d in %s", p.QPN, p.ReceiveMTU, list(good))
	if len(blank) > 0 {
		return "", departed("private data in every set-up message", "%s, but zeros in %s", seen, list(blank))
	}
	return seen, nil
}

func list(names []string) string { return strings.Join(slices.Compact(names), ", ") }
