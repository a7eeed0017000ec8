package probe

import (
	"fmt"
	"slices"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// warmUp returns a connection that has carried an echo, so that the way back is open too.
func (s *session) warmUp() (*conn, error) {
	c, err := s.connect()
	if err != nil {
		return nil, err
	}
	return c, s.fence(c)
}

func checkGap(s *session) (string, error) {
	c, err := s.warmUp()
	if err != nil {
		return "", err
	}
	// A gap has only one NAK, so if that is lost it takes a new gap to get another.
	for try := 1; ; try++ {
		nak := response{roce.NAKSequence, c.next}
		var packets []roce.Packet
		var last *echo
		for range 3 {
			last = s.echoes.request(smallEcho)
			packets = append(packets, c.segment(last.message())...)
		}
		c.responses = nil
		s.post(c, packets[1])
		s.await(patience/echoTries, func() bool { return c.responses.has(nak) })
		s.post(c, packets[2])
		s.linger()

		naks := 0
		for _, r := range c.responses {
			if r == nak {
				naks++
			}
		}
		switch {
		case last.replies > 0:
			return "", failed("nothing beyond the gap to be delivered", "a reply to such an echo")
		case naks > 1:
			return "", failed("one NAK for the gap", "%d", naks)
		case c.unacked != nak.psn || naks == 0 && try == echoTries:
			return "", failed(nak.String(), "%v", c.responses)
		}
		if err := s.deliver(c, packets); err != nil {
			return "", during(err, "once the gap is filled")
		}
		if naks == 1 {
			return "one NAK, then the resend was taken", during(s.fence(c), "once the gap is filled")
		}
	}
}

// checkDuplicate puts a new echo in the duplicate. A responder goes by the PSN
// alone, and a reply to that echo can have no other cause.
func checkDuplicate(s *session) (string, error) {
	c, err := s.warmUp()
	if err != nil {
		return "", err
	}
	e, ack := s.echoes.request(smallEcho), response{roce.ACK, c.next.Add(-1)}
	c.responses = nil
	if !s.insist(patience, func() { s.post(c, c.only(ack.psn, e.message())) }, func() bool { return c.responses.has(ack) }) {
		return "", failed(ack.String(), "%v", c.responses)
	}
	if err := s.fence(c); err != nil {
		return "", during(err, "after the duplicate")
	}
	if e.replies > 0 {
		return "", failed("the duplicate not to be delivered", "a reply to it")
	}
	return "acknowledged, and not echoed", nil
}

// checkPSNWrap makes the peer send across the wrap, by choosing its starting
// PSN. The PSN at which the peer receives is its own choice, up to 16 million
// packets from the wrap, so that side is shown a packet from across the wrap
// and must judge rightly whether it lies ahead or behind.
func checkPSNWrap(s *session) (string, error) {
	const before = 2
	self, first := s.newIdentity(), len(s.conns)
	self.firstPSN = psnSpace - before
	c, err := s.connectAs(self)
	if err != nil {
		return "", err
	}
	var e *echo
	for range before + 1 {
		if e, err = s.ping(c, min(c.mtu, 2*int(c.pathMTU)+frame.HeaderLen)); err != nil {
			return "", during(err, "across the wrap")
		}
	}
	if e.via == nil {
		return "", skipped("the peer replies by datagram")
	}
	if !slices.ContainsFunc(s.conns[first:], func(c *conn) bool { return c.wrapped }) {
		return "", skipped("the peer kept changing connections, and none reached the wrap")
	}
	const sent = "sends across the wrap"
	if !s.report.passed("gap") || !s.report.passed("duplicate") {
		return sent, nil
	}
	return sent + ", and compares PSNs across it", s.compareAcrossWrap(c)
}

func (s *session) compareAcrossWrap(c *conn) error {
	for try := 1; ; try++ {
		stray, want := roce.PSN(psnSpace-1), response{roce.ACK, c.next.Add(-1)}
		if stray.Sub(c.next) >= 0 {
			stray, want = 0, response{roce.NAKSequence, c.next}
		}
		if stray == 0 && c.next == psnSpace/2 {
			return nil // exactly opposite, and so on neither side
		}
		c.responses = nil
		s.post(c, c.only(stray, s.echoes.filler(smallEcho)))
		if s.await(patience/echoTries, func() bool { return c.responses.has(want) }) {
			return nil
		}
		if len(c.responses) > 0 || try == echoTries {
			return failed(fmt.Sprintf("%v in answer to PSN %#06x", want, stray), "%v", c.responses)
		}
		// Progress lets the peer NAK again, if its one NAK was lost.
		if err := s.fence(c); err != nil {
			return during(err, "after PSN %#06x", stray)
		}
	}
}

// checkBadICRC sends a spoiled packet and then a good one with the same PSN.
// Only one of the two can be delivered.
func checkBadICRC(s *session) (string, error) {
	c, err := s.warmUp()
	if err != nil {
		return "", err
	}
	e, psn := s.echoes.request(smallEcho), c.next
	packet := s.encode(s.path(), c.only(psn, e.message()))
	packet[len(packet)-1] ^= 1
	c.responses = nil
	s.flush()
	s.linger()
	drawn := c.responses
	err = s.fence(c)
	switch {
	case e.replies > 0:
		return "", failed("the packet to be dropped", "it delivered and echoed")
	case slices.ContainsFunc(drawn, func(r response) bool { return r.psn == psn }):
		return "", failed("the packet to be dropped in silence", "%v", drawn)
	}
	return "dropped, and its PSN still free", during(err, "at the dropped packet's PSN")
}
