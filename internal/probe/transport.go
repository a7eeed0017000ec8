package probe

import (
	"fmt"
	"slices"
	"strings"

	"ipoibd/roce"
)

const (
	// window is how many packets go out before the probe waits for an ACK.
	window = 32
	// maxMessage is more than any IP packet and its header, and so more than a peer may send.
	maxMessage = 1 << 17
	psnSpace   = 1 << 24
)

// requester is the sending half of a connection.
type requester struct {
	next, unacked roce.PSN
	// responses are the ACKs and NAKs since a check last cleared them.
	responses responses
	congested bool // mark every packet CE
	cnp       *roce.TrafficClass
}

type response struct {
	syndrome roce.Syndrome
	psn      roce.PSN
}

func (r response) String() string {
	switch {
	case r.syndrome.IsACK():
		return fmt.Sprintf("an ACK of PSN %#06x", r.psn)
	case r.syndrome.IsRNR():
		return fmt.Sprintf("an RNR NAK for PSN %#06x", r.psn)
	case r.syndrome == roce.NAKSequence:
		return fmt.Sprintf("a sequence NAK for PSN %#06x", r.psn)
	}
	return fmt.Sprintf("NAK %#02x for PSN %#06x", r.syndrome, r.psn)
}

func (r response) fatal() bool {
	return !r.syndrome.IsACK() && !r.syndrome.IsRNR() && r.syndrome != roce.NAKSequence
}

type responses []response

// has reports whether want is among rs, with whatever credit count if it is an ACK.
func (rs responses) has(want response) bool {
	return slices.ContainsFunc(rs, func(r response) bool {
		return r == want || r.psn == want.psn && r.syndrome.IsACK() && want.syndrome.IsACK()
	})
}

func (rs responses) String() string {
	if len(rs) == 0 {
		return "no response"
	}
	var texts []string
	for _, r := range slices.Compact(slices.Clone(rs)) {
		texts = append(texts, r.String())
	}
	return strings.Join(texts[:min(len(texts), 3)], ", then ")
}

// responder is the receiving half of a connection.
type responder struct {
	expected roce.PSN
	msn      uint32
	message  []byte // nil between messages
	naked    bool   // the present gap has had its NAK

	longestPacket, longestMessage int
	wrapped                       bool // PSN 0 has been received
}

// segment cuts a message into packets, and gives them the next PSNs.
func (c *conn) segment(message []byte) []roce.Packet {
	var packets []roce.Packet
	for payload := range slices.Chunk(message, int(c.pathMTU)) {
		packets = append(packets, roce.Packet{Opcode: roce.OpSendMiddle, PSN: c.next, Payload: payload})
		c.next = c.next.Add(1)
	}
	last := &packets[len(packets)-1]
	packets[0].Opcode = roce.OpSendFirst
	last.Opcode, last.AckReq = roce.OpSendLast, true
	if len(packets) == 1 {
		last.Opcode = roce.OpSendOnly
	}
	return packets
}

// only is a whole message at any PSN, right or wrong.
func (c *conn) only(psn roce.PSN, message []byte) roce.Packet {
	return roce.Packet{Opcode: roce.OpSendOnly, DestQPN: c.remoteQPN, AckReq: true, PSN: psn, Payload: message}
}

func (s *session) post(c *conn, p roce.Packet) {
	path := s.path()
	if path.Class |= roce.ECT0; c.congested {
		path.Class |= roce.CE
	}
	p.DestQPN = c.remoteQPN
	s.transmit(path, p)
}

// deliver sends consecutive packets by go-back-N until all are acknowledged.
func (s *session) deliver(c *conn, packets []roce.Packet) error {
	c.responses = nil
	giveUp := s.wire.Now().Add(patience)
	for len(packets) > 0 {
		burst := packets[:min(window, len(packets))]
		burst[len(burst)-1].AckReq = true
		for _, p := range burst {
			s.post(c, p)
		}
		acked := func() int { return c.unacked.Sub(burst[0].PSN) }
		s.await(resend, func() bool {
			return acked() >= len(burst) || acked() > 0 && c.responses.has(response{roce.NAKSequence, c.unacked})
		})

		expected := response{roce.ACK, burst[len(burst)-1].PSN}.String()
		switch {
		case acked() > 0:
			packets, giveUp, c.responses = packets[min(acked(), len(packets)):], s.wire.Now().Add(patience), nil
		case c.state == closed:
			return failed(expected, "the connection ended by %s", c.fate())
		case slices.ContainsFunc(c.responses, response.fatal) || s.wire.Now() >= giveUp || s.over():
			return failed(expected, "%v", c.responses)
		}
	}
	return nil
}

func (s *session) receiveRC(c *conn, p *roce.Packet, class roce.TrafficClass) {
	switch p.Opcode {
	case roce.OpCNP:
		c.cnp = &class
	case roce.OpAcknowledge:
		c.receiveResponse(response{p.Syndrome, p.PSN})
	default:
		if !c.open() {
			return
		}
		if c.state == accepting {
			c.enter(established)
		}
		s.receiveRequest(c, p)
	}
}

func (r *requester) receiveResponse(got response) {
	if len(r.responses) < 4*window {
		r.responses = append(r.responses, got)
	}
	upTo := got.psn // a NAK acknowledges what came before
	if got.syndrome.IsACK() {
		upTo = upTo.Add(1)
	}
	if upTo.Sub(r.unacked) > 0 && upTo.Sub(r.next) <= 0 {
		r.unacked = upTo
	}
}

func (s *session) receiveRequest(c *conn, p *roce.Packet) {
	respond := func(syndrome roce.Syndrome, psn roce.PSN) {
		s.post(c, roce.Packet{Opcode: roce.OpAcknowledge, Syndrome: syndrome, PSN: psn, MSN: c.msn})
	}
	switch ahead := p.PSN.Sub(c.expected); {
	case ahead < 0:
		respond(roce.ACK, c.expected.Add(-1))
		return
	case ahead > 0:
		if !c.naked {
			c.naked = true
			s.oddities.note("PSN %#06x from the peer in place of %#06x", p.PSN, c.expected)
			respond(roce.NAKSequence, c.expected)
		}
		return
	}
	message, fault := c.take(p, c.pathMTU)
	if fault != "" {
		s.oddities.note("%s", fault)
		respond(roce.NAKInvalidRequest, p.PSN)
		return
	}
	if p.AckReq || message != nil {
		respond(roce.ACK, p.PSN)
	}
	if message != nil {
		s.receiveFrame(message, c)
	}
}

// take adds the expected packet to the message in hand, and returns that once
// it is whole. If the packet is not valid there, it says why.
func (r *responder) take(p *roce.Packet, mtu roce.PathMTU) (message []byte, fault string) {
	starts := p.Opcode == roce.OpSendFirst || p.Opcode == roce.OpSendOnly || p.Opcode == roce.OpSendOnlyImm
	ends := p.Opcode != roce.OpSendFirst && p.Opcode != roce.OpSendMiddle
	switch n := len(p.Payload); {
	case p.Opcode > roce.OpSendOnlyImm:
		return nil, fmt.Sprintf("opcode %#02x, which is not a SEND", p.Opcode)
	case starts != (r.message == nil):
		return nil, fmt.Sprintf("SEND opcode %#02x out of order", p.Opcode)
	case n > int(mtu) || n < int(mtu) && !ends:
		return nil, fmt.Sprintf("%d bytes in SEND opcode %#02x at path MTU %d", n, p.Opcode, mtu)
	case len(r.message)+n > maxMessage:
		return nil, "a message that never ends"
	}
	if starts {
		r.message = make([]byte, 0, len(p.Payload))
	}
	r.message = append(r.message, p.Payload...)
	r.longestPacket, r.longestMessage = max(r.longestPacket, len(p.Payload)), max(r.longestMessage, len(r.message))
	r.expected, r.naked, r.wrapped = r.expected.Add(1), false, r.wrapped || p.PSN == 0
	if ends {
		message, r.message, r.msn = r.message, nil, r.msn+1
	}
	return message, ""
}
