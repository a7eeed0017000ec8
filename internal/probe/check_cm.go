package probe

import (
	"fmt"

	"ipoibd/internal/mad"
	"ipoibd/roce"
)

func checkHandshake(s *session) (string, error) {
	if !s.peer.RC {
		return "", failed("the RC flag in the link address", "it clear: the peer is in datagram mode")
	}
	s.prefix = mad.PrefixRFC
	c := s.dial(mad.PrefixRFC)
	if c.rejected(mad.ReasonServiceID) {
		s.prefix = mad.PrefixLinux
		if c = s.dial(mad.PrefixLinux); c.state != replied {
			return "", failed("a REP", "REJ 8 for the RFC's service ID, and for Linux's %s", c.fate())
		}
	}
	if c.state != replied {
		return "", failed("a REP", "%s", c.fate())
	}
	switch rep := c.reps[0]; {
	case rep.TransactionID != c.req.TransactionID:
		return "", failed(fmt.Sprintf("the REQ's transaction ID %#x in the REP", c.req.TransactionID), "%#x", rep.TransactionID)
	case rep.LocalCommID == 0 || !isUnicast(rep.QPN):
		return "", failed("a communication ID and a QPN in the REP", "ID %#x and QPN %#x", rep.LocalCommID, rep.QPN)
	}
	s.confirm(c)
	s.mtu = c.mtu
	err := s.deliver(c, c.segment(s.echoes.filler(smallEcho)))
	return fmt.Sprintf("MTU %d, path MTU %d", c.mtu, c.pathMTU), during(err, "(the REP's starting PSN)")
}

func checkServiceID(s *session) (string, error) {
	// A QPN this far away is unlikely to be that of a second interface.
	other := s.prefix.Service(s.peer.QPN ^ 0x5a5a00)
	if c := s.request(other); !c.rejected(mad.ReasonServiceID) {
		return "", failed(fmt.Sprintf("REJ 8 for %v, which names another QPN", other), "%s", c.fate())
	}
	served := s.prefix.Service(s.peer.QPN)
	if s.linux() {
		return "", departed(mad.PrefixRFC.Service(s.peer.QPN).String(), "serves %v, and rejects the RFC's", served)
	}
	return fmt.Sprintf("serves %v", served), nil
}

// The QPN decides the comparison before the GID does, so the probe picks its
// side by picking its QPN. The GIDs are the same both times, which catches a
// peer that compares those first.

func checkCrossingPeerSmaller(s *session) (string, error) {
	ours, theirs, err := s.cross(s.peer.QPN + 1)
	if err != nil {
		return "", err
	}
	if ours.state != replied {
		return "", failed("a REP to the probe's REQ", "%s", ours.fate())
	}
	s.confirm(ours)
	if s.linux() {
		s.accept(theirs) // it replies on no other
	} else {
		s.disconnect(theirs)
	}
	return "accepted with a REP", during(s.fence(ours), "after the crossing")
}

func checkCrossingPeerLarger(s *session) (string, error) {
	const expected = "REJ 28 to the probe's REQ"
	ours, theirs, err := s.cross(s.peer.QPN - 1)
	if err != nil {
		return "", err
	}
	s.accept(theirs)
	if ours.state == replied && s.linux() {
		s.confirm(ours)
		if err := s.fence(ours); err != nil {
			return "", during(err, "after the crossing")
		}
		return "", departed(expected, "no tie-break: it accepts, and keeps both connections")
	}
	if !ours.rejected(mad.ReasonConsumer) {
		return "", failed(expected, "%s", ours.fate())
	}
	if s.await(patience, func() bool { return theirs.state != accepting }); theirs.state != established {
		return "", failed("an RTU on the peer's own connection", "%s", theirs.fate())
	}
	return "rejected with REJ 28, and its own REQ prevailed", during(s.fence(theirs), "after the crossing")
}

// cross makes the peer dial, by giving it an echo over UD to answer. It leaves
// that REQ outstanding, sends its own, and returns once that has been answered.
func (s *session) cross(qpn roce.QPN) (ours, theirs *conn, err error) {
	if !isUnicast(qpn) {
		return nil, nil, skipped("no QPN lies on that side of the peer's %#x", s.peer.QPN)
	}
	self := s.newIdentity()
	self.qpn, self.holding = qpn, true
	if err := s.become(self); err != nil {
		return nil, nil, err
	}
	e := s.echoes.request(smallEcho)
	s.insist(patience, func() { s.sendDatagram(s.Peer, s.peer.QPN, e.message()) }, func() bool { return s.held() != nil || e.replies > 0 })
	if theirs = s.held(); theirs == nil && e.replies > 0 {
		s.await(silence, func() bool { return s.held() != nil }) // it may use UD only while it connects
		if theirs = s.held(); theirs == nil {
			return nil, nil, skipped("the peer replies by datagram and does not dial")
		}
	}
	if theirs == nil {
		return nil, nil, failed("a REQ or a reply, after an echo request over UD", "neither in %v", patience)
	}
	ours = s.request(s.prefix.Service(s.peer.QPN))
	s.self.holding = false
	return ours, theirs, nil
}

func checkLostRTU(s *session) (string, error) {
	c, err := s.dialAs(s.newIdentity())
	if err != nil {
		return "", err
	}
	start := s.wire.Now()
	if !s.await(patience, func() bool { return len(c.reps) > 1 }) {
		return "", failed(fmt.Sprintf("the REP again, after the REQ's timeout of %v", round(timeoutCode.Duration())), "none in %v", patience)
	}
	seen := fmt.Sprintf("REP again after %v", round(s.wire.Now().Sub(start)))
	if err := c.sameREPs(); err != nil {
		return "", err
	}
	return seen, during(s.fence(c), "with no RTU sent")
}

func checkDuplicateREQ(s *session) (string, error) {
	c, err := s.dialAs(s.newIdentity())
	if err != nil {
		return "", err
	}
	s.sendMAD(c.req)
	s.confirm(c)
	if err := s.fence(c); err != nil {
		return "", during(err, "after a repeated REQ")
	}
	s.sendMAD(c.req)
	s.linger()
	if err := c.sameREPs(); err != nil {
		return "", err
	}
	if c.state != established {
		return "", failed("the connection to stay up", "%s", c.fate())
	}
	return "repeated before and after the RTU", during(s.fence(c), "after a repeated REQ")
}

// sameREPs fails if the peer has answered one REQ with two connections.
func (c *conn) sameREPs() error {
	first := c.reps[0]
	for _, rep := range c.reps {
		if rep.LocalCommID != first.LocalCommID || rep.QPN != first.QPN || rep.StartingPSN != first.StartingPSN {
			return failed(fmt.Sprintf("no REP but the first, for ID %#x, QPN %#x and PSN %#06x", first.LocalCommID, first.QPN, first.StartingPSN),
				"one for ID %#x, QPN %#x and PSN %#06x", rep.LocalCommID, rep.QPN, rep.StartingPSN)
		}
	}
	return nil
}

func checkDREQ(s *session) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	filler := s.echoes.filler(smallEcho)
	if err := s.deliver(c, c.segment(filler)); err != nil {
		return "", err
	}
	s.disconnect(c)
	s.await(patience, func() bool { return c.state == closed })
	drep, ok := c.ending.(*mad.DREP)
	switch {
	case c.ending == nil:
		return "", failed("a DREP", "none in %v", patience)
	case !ok:
		return "", failed("a DREP", "%s", c.fate())
	case drep.TransactionID != c.head.TransactionID:
		return "", failed(fmt.Sprintf("the DREQ's transaction ID %#x in the DREP", c.head.TransactionID), "%#x", drep.TransactionID)
	}

	s.linger() // the DREP may leave before the QP is down
	late := response{roce.ACK, c.next}
	s.post(c, c.only(c.next, filler))
	if s.await(silence, func() bool { return c.responses.has(late) }) {
		return "", failed("the closed connection to take no data", "%v", late)
	}
	return "DREP, and later data ignored", nil
}
