package mad

import "ipoibd/roce"

// Service ID resolution asks a host which UD queue pair serves a service ID.
// It concerns no connection, so its messages are not among [Message].
const (
	attrSIDRRequest = 0x17
	attrSIDRReply   = 0x18

	// noService is port 0 of RDMA-CM's UDP space, on which nobody can listen.
	noService       = 0x0111 << 16
	sidrUnsupported = 1
)

// SIDR is a request for a service that nobody offers, or a reply that says so.
// Every Linux CM sends that reply, which makes the pair a ping.
type SIDR struct {
	Reply bool
	// A reply repeats both.
	TransactionID uint64
	RequestID     uint32
	PKey          roce.PKey // in a request
}

func isSIDR(b []byte) bool {
	if len(b) != Size || be.Uint32(b) != cmSend {
		return false
	}
	a := Attribute(be.Uint16(b[16:]))
	return a == attrSIDRRequest || a == attrSIDRReply
}

// ParseSIDR decodes a request for any service, or a reply with any status.
func ParseSIDR(b []byte) (m SIDR, ok bool) {
	if !isSIDR(b) {
		return m, false
	}
	body := b[headerSize:]
	m = SIDR{Reply: Attribute(be.Uint16(b[16:])) == attrSIDRReply, TransactionID: be.Uint64(b[8:]), RequestID: be.Uint32(body)}
	if !m.Reply {
		m.PKey = roce.PKey(be.Uint16(body[4:]))
	}
	return m, true
}

// Encode returns m as a MAD.
func (m SIDR) Encode() []byte {
	b := make([]byte, Size)
	body := b[headerSize:]
	be.PutUint32(b, cmSend)
	be.PutUint64(b[8:], m.TransactionID)
	be.PutUint32(body, m.RequestID)
	if m.Reply {
		be.PutUint16(b[16:], attrSIDRReply)
		body[4] = sidrUnsupported
		be.PutUint64(body[12:], noService)
	} else {
		be.PutUint16(b[16:], attrSIDRRequest)
		be.PutUint16(body[4:], uint16(m.PKey))
		be.PutUint64(body[8:], noService)
	}
	return b
}

// Packet returns the datagram that carries a MAD from QP1 to QP1.
func Packet(key roce.PKey, mad []byte) roce.Packet {
	return roce.UD{QPN: roce.QP1, PKey: key, QKey: roce.QP1QKey}.Packet(roce.QP1, mad)
}

// Carries reports whether p is a datagram for QP1, with its Q_Key.
func Carries(p *roce.Packet) bool {
	return p.Opcode.IsUD() && p.DestQPN == roce.QP1 && p.QKey == roce.QP1QKey
}
