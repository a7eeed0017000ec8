package probe

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// checkPathMTU lowers the session's path MTU until full packets pass both ways.
func checkPathMTU(s *session) (string, error) {
	expected := fmt.Sprintf("payloads of %d bytes, in IP packets of %d", s.PathMTU, s.onWire(int(s.PathMTU)))
	var fault string
	if s.ceiling != 0 {
		fault = fmt.Sprintf("the peer refuse more than %d with REJ 26", s.ceiling)
	}
	for {
		first := len(s.conns)
		c, err := s.connect()
		if err != nil {
			return "", err
		}
		full := min(int(c.pathMTU), c.mtu+frame.HeaderLen)
		carried := s.climb(c, full)
		if carried < full {
			fault = cmp.Or(fault, fmt.Sprintf("no payload over %d bytes, in an IP packet of %d, reach the peer", carried, s.onWire(carried)))
		} else if _, err := s.ping(c, full-frame.HeaderLen); err != nil {
			fault = cmp.Or(fault, fmt.Sprintf("payloads of %d bytes reach the peer, but not come back", full))
		} else if fault != "" {
			return "", failed(expected, "%s; path MTU %d works: give every hop and both hosts the same link MTU", fault, c.pathMTU)
		} else {
			return s.describePath(full, s.longest(first).longestPacket), nil
		}

		if s.pathMTU == roce.MinPathMTU {
			return "", failed(expected, "%s; no path MTU works", fault)
		}
		for s.pathMTU /= 2; int(s.pathMTU) > carried && s.pathMTU > roce.MinPathMTU; {
			s.pathMTU /= 2
		}
	}
}

func (s *session) describePath(out, back int) string {
	seen := fmt.Sprintf("payloads of %d bytes, in IP packets of %d", out, s.onWire(out))
	if out < int(s.PathMTU) {
		seen += "; the connection's MTU allows no more"
	}
	if back < out {
		seen += "; the way back is untested, as the peer replied in smaller pieces"
	}
	return seen
}

// onWire returns the IP length of a SEND with this payload.
func (s *session) onWire(payload int) int {
	p := roce.Packet{Payload: make([]byte, payload)}
	return len(ipHeader(s.Local, s.Peer, protoUDP, 0)) + udpLen + p.Len()
}

// climb returns the longest single packet that reaches the peer, up to full. It
// sends ladders of ever longer packets, each ladder finer than the last, and
// the ACK tells how far up the path let them through. Every ladder ends with a
// full packet, so that a chance loss is not taken for the limit.
func (s *session) climb(c *conn, full int) (carried int) {
	const rungs = 16
	carried = min(smallEcho, full)
	for _, step := range []int{256, 16, 4, 4} {
		var lengths []int
		for n := carried + step; n < full && len(lengths) < rungs; n += step {
			lengths = append(lengths, n)
		}
		lengths = append(lengths, full)
		start := c.next
		for _, n := range lengths {
			s.post(c, c.segment(s.echoes.filler(n))[0])
		}
		if s.await(2*resend, func() bool { return c.unacked == c.next }) {
			return full
		}
		if n := c.unacked.Sub(start); n > 0 {
			carried = lengths[n-1]
		}
		c.next = c.unacked
	}
	return carried
}

func reportReturnPath(s *session) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	e, err := s.ping(c, smallEcho)
	switch {
	case err != nil:
		return "", err
	case e.via == c:
		return "replies on the probe's connection", nil
	case e.via == nil:
		return "replies by datagram", nil
	case s.linux():
		return "", departed("replies on the probe's connection", "sends only on a connection that it opened")
	}
	return "replies on a connection of its own", nil
}

func reportRTT(s *session) (string, error) {
	const samples = 21
	c, err := s.warmUp()
	if err != nil {
		return "", err
	}
	var times []time.Duration
	// On a long path fewer samples do.
	for end := s.wire.Now().Add(2 * resend); len(times) < samples && s.wire.Now() < end; {
		start := s.wire.Now()
		e, err := s.ping(c, smallEcho)
		if err != nil {
			return "", err
		}
		times = append(times, round(e.at.Sub(start)))
	}
	slices.Sort(times)
	return fmt.Sprintf("median %v, least %v, most %v, of %d echoes", times[len(times)/2], times[0], times[len(times)-1], len(times)), nil
}

// round keeps three figures.
func round(d time.Duration) time.Duration {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit)
}

// kind sorts packets by the class that a sender might give them.
type kind uint8

const (
	kindData kind = iota
	kindACK
	kindCM
	kindUD
	kindCNP
)

var kinds = [...]string{kindData: "data", kindACK: "ACKs", kindCM: "CM", kindUD: "UD", kindCNP: "CNPs"}

func kindOf(p *roce.Packet) kind {
	switch {
	case p.Opcode == roce.OpCNP:
		return kindCNP
	case p.Opcode == roce.OpAcknowledge:
		return kindACK
	case !p.Opcode.IsUD():
		return kindData
	case p.DestQPN == roce.QP1:
		return kindCM
	}
	return kindUD
}

func describeClass(c roce.TrafficClass) string {
	return fmt.Sprintf("DSCP %d %s", c.DSCP(), [...]string{"not-ECT", "ECT(1)", "ECT(0)", "CE"}[c.ECN()])
}

// reportMarks lists every class that has arrived so far, with what carried it.
func reportMarks(s *session) (string, error) {
	var seen []string
	for class := range len(s.classes[0]) {
		var on []string
		for k, name := range kinds {
			if s.classes[k][class] {
				on = append(on, name)
			}
		}
		if len(on) > 0 {
			seen = append(seen, describeClass(roce.TrafficClass(class))+" on "+list(on))
		}
	}
	return strings.Join(seen, "; "), nil
}

func reportCNP(s *session) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	c.congested = true
	for range echoTries {
		if err := s.deliver(c, c.segment(s.echoes.filler(smallEcho))); err != nil {
			return "", during(err, "marked CE")
		}
		if s.await(silence/2, func() bool { return c.cnp != nil }) {
			return "a CNP came, with " + describeClass(*c.cnp), nil
		}
	}
	return "no CNP: the peer ignores CE, or the path clears it", nil
}
