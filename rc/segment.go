package rc

import "ipoibd/roce"

// segment is the part of a message that one packet carries.
type segment struct {
	msg            *Message
	offset, length uint16
	opcode         roce.Opcode
}

// final reports whether s is the end of its message.
func (s *segment) final() bool { return int(s.offset)+int(s.length) == len(s.msg.Data) }

func (s *segment) describe(p *roce.Packet) {
	p.Opcode, p.Payload = s.opcode, s.msg.Data[s.offset:][:s.length]
}

// cursor is a message, and how much of it has been transmitted.
type cursor struct {
	msg    *Message
	offset int
}

// segmenter cuts messages into packets.
type segmenter struct {
	mtu     int
	current cursor
}

func (g *segmenter) busy() bool { return g.current.msg != nil }

func (g *segmenter) begin(m *Message) { g.current = cursor{msg: m} }

// peek returns the next segment of the current message.
func (g *segmenter) peek() segment {
	c := g.current
	rest := len(c.msg.Data) - c.offset
	return segment{
		msg: c.msg, offset: uint16(c.offset), length: uint16(min(rest, g.mtu)),
		opcode: sendOpcode(c.offset == 0, rest <= g.mtu),
	}
}

// advance moves past s, which peek has returned.
func (g *segmenter) advance(s *segment) {
	if g.current.offset += g.mtu; s.final() {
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
