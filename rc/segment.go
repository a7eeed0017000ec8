package rc

import "ipoibd/roce"

// RC cannot mix the packets of two messages. So with [Config.Interleave] a long
// message that is in a short one's way goes as several pieces, each a whole SEND.
// Two bits of the BTH that IPoIB has no use for tell the responder to join them:
//
//	Solicited, on a piece's last packet    the message pauses here
//	MigReq, on a piece's first packet      the paused message resumes
//
// One message at a time may be paused.

// segment is the part of a message that one packet carries.
type segment struct {
	msg            *Message
	offset, length uint16
	framing
}

// framing is a packet's place in its message.
type framing struct {
	opcode          roce.Opcode
	pauses, resumes bool
	sealed          bool // as received
}

// final reports whether s is the end of its message.
func (s *segment) final() bool { return int(s.offset)+int(s.length) == len(s.msg.Data) }

func (s *segment) describe(p *roce.Packet) {
	p.Opcode, p.Solicited, p.MigReq, p.Payload = s.opcode, s.pauses, s.resumes, s.msg.Data[s.offset:][:s.length]
}

// cursor is a message, and how much of it has been transmitted.
type cursor struct {
	msg    *Message
	offset int
}

func (c cursor) rest() int { return len(c.msg.Data) - c.offset }

// segmenter cuts messages into packets.
type segmenter struct {
	mtu             int
	current, paused cursor
	open            bool // a SEND has begun on the wire, and not ended
}

func (g *segmenter) busy() bool { return g.current.msg != nil || g.paused.msg != nil }

func (g *segmenter) begin(m *Message) { g.current = cursor{msg: m} }

func (g *segmenter) resume() { g.current, g.paused = g.paused, cursor{} }

// peek returns the next segment of the current message, which pauses there if
// asked to and if more remains.
func (g *segmenter) peek(pause bool) segment {
	c := g.current
	final := c.rest() <= g.mtu
	return segment{c.msg, uint16(c.offset), uint16(min(c.rest(), g.mtu)), framing{
		opcode: sendOpcode(!g.open, final || pause), pauses: pause && !final, resumes: !g.open && c.offset > 0,
	}}
}

// advance moves past s, which peek has returned.
func (g *segmenter) advance(s *segment) {
	g.current.offset += g.mtu
	if s.pauses {
		g.paused = g.current
	}
	if g.open = !s.pauses && !s.final(); !g.open {
		g.current = cursor{}
	}
}

func sendOpcode(first, last bool) roce.Opcode {
	switch {
	case first && last:
		return roce.OpSendOnly
	case first:
		return roce.OpSendFirst
	case last:
		return roce.OpSendLast
	default:
		return roce.OpSendMiddle
	}
}
