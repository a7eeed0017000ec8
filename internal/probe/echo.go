package probe

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"ipoibd/internal/checksum"
	"ipoibd/internal/frame"
	"ipoibd/roce"
)

var be = binary.BigEndian

const (
	ipv4Len, ipv6Len, fragmentLen, icmpLen = 20, 40, 8, 8

	protoICMP, protoUDP, protoFragment, protoICMPv6 = 1, 17, 44, 58

	// smallEcho is an IP length that fits every MTU and every path MTU.
	smallEcho = 64
	echoTries = 3
)

// echo is one ICMP echo request. Its reply is the only proof, from outside,
// that a message reached the peer's IP layer.
type echo struct {
	packet []byte
	data   []byte // the ICMP body, from the identifier on

	replies int
	damaged bool
	at      roce.Time
	via     *conn // nil for UD
}

func (e *echo) message() []byte { return ipFrame(e.packet) }

func ipFrame(packet []byte) []byte {
	return append(frame.AppendHeader(nil, frame.TypeOf(packet)), packet...)
}

// echoes makes requests and matches replies to them.
type echoes struct {
	local, remote netip.Addr
	id            uint16
	asked         []*echo // by sequence number

	// The reply being reassembled. The peer sends one at a time, in order.
	partial   []byte
	partialID uint32
}

// types returns the IP protocol and the ICMP types of request and reply.
func (es *echoes) types() (protocol, request, reply uint8) {
	if es.local.Is4() {
		return protoICMP, 8, 0
	}
	return protoICMPv6, 128, 129
}

// smallest is the IP length of an echo with no data.
func (es *echoes) smallest() int {
	if es.local.Is4() {
		return ipv4Len + icmpLen
	}
	return ipv6Len + icmpLen
}

// request returns a new echo request whose IP length is size.
func (es *echoes) request(size int) *echo {
	_, request, _ := es.types()
	e := es.build(request, size)
	es.asked = append(es.asked, e)
	return e
}

// filler returns a message of this length that draws no answer: an echo reply
// that nobody asked for.
func (es *echoes) filler(length int) []byte {
	_, _, reply := es.types()
	return es.build(reply, length-frame.HeaderLen).message()
}

func (es *echoes) build(icmpType uint8, size int) *echo {
	protocol, _, _ := es.types()
	seq := uint16(len(es.asked))
	icmp := make([]byte, size-es.smallest()+icmpLen)
	icmp[0] = icmpType
	be.PutUint32(icmp[4:], uint32(es.id)<<16|uint32(seq))
	// Data that never repeats shows a misplaced segment.
	_, _ = rand.NewChaCha8([32]byte{byte(seq), byte(seq >> 8)}).Read(icmp[icmpLen:])

	header := ipHeader(es.local, es.remote, protocol, len(icmp))
	var pseudo uint16
	if es.local.Is4() {
		be.PutUint16(header[4:], es.id+seq)
		sealIPv4(header)
	} else {
		pseudo = checksum.Pseudo(header[8:], protocol, len(icmp))
	}
	be.PutUint16(icmp[2:], ^checksum.Sum(icmp, pseudo))
	packet := slices.Concat(header, icmp)
	return &echo{packet: packet, data: packet[len(header)+4:]}
}

// ipHeader returns the header for a payload of n bytes, without IPv4's checksum.
func ipHeader(src, dst netip.Addr, protocol uint8, n int) []byte {
	header := []byte{0x60, 0, 0, 0, byte(n >> 8), byte(n), protocol, hopLimit}
	if src.Is4() {
		n += ipv4Len
		header = []byte{0x45, 0, byte(n >> 8), byte(n), 0, 0, 0, 0, hopLimit, protocol, 0, 0}
	}
	return append(append(header, src.AsSlice()...), dst.AsSlice()...)
}

func sealIPv4(header []byte) { be.PutUint16(header[10:], ^checksum.Sum(header, 0)) }

// piece is the payload of an IP packet, and its place in the whole.
type piece struct {
	protocol uint8
	id       uint32
	offset   int
	more     bool
	payload  []byte
}

// pieceOf takes apart a packet that [frame.ParseIP] has accepted, cut to its length.
func pieceOf(b []byte) piece {
	switch {
	case frame.TypeOf(b) == frame.TypeIPv4:
		word := be.Uint16(b[6:])
		return piece{b[9], uint32(be.Uint16(b[4:])), 8 * int(word&0x1fff), word&0x2000 != 0, b[4*(b[0]&0xf):]}
	case b[6] == protoFragment:
		b = b[ipv6Len:]
		word := be.Uint16(b[2:])
		return piece{b[0], be.Uint32(b[4:]), int(word &^ 7), word&1 != 0, b[fragmentLen:]}
	}
	return piece{protocol: b[6], payload: b[ipv6Len:]}
}

func (es *echoes) receive(now roce.Time, packet []byte, via *conn) {
	ip, err := frame.ParseIP(packet)
	if err != nil || ip.Src != es.remote || ip.Dst != es.local {
		return
	}
	protocol, _, reply := es.types()
	p := pieceOf(packet[:ip.Len])
	if p.protocol != protocol {
		return
	}
	icmp := es.reassemble(p)
	if len(icmp) < icmpLen || icmp[0] != reply || be.Uint16(icmp[4:]) != es.id || int(be.Uint16(icmp[6:])) >= len(es.asked) {
		return
	}
	e := es.asked[be.Uint16(icmp[6:])]
	e.replies, e.at, e.via = e.replies+1, now, via
	e.damaged = e.damaged || !bytes.Equal(icmp[4:], e.data)
}

// reassemble returns the whole payload once p completes it.
func (es *echoes) reassemble(p piece) []byte {
	if p.offset == 0 {
		if !p.more {
			return p.payload
		}
		es.partial, es.partialID = nil, p.id
	}
	if p.id != es.partialID || p.offset != len(es.partial) {
		return nil
	}
	if es.partial = append(es.partial, p.payload...); p.more {
		return nil
	}
	return es.partial
}

// ping sends an echo of this IP length over c, and returns it once answered. It
// tries again because RC does not cover the whole way: a reply may come by UD,
// or by a connection that one loss ends.
func (s *session) ping(c *conn, size int) (*echo, error) {
	var sent []*echo
	var answered *echo
	done := func() bool {
		for _, e := range sent {
			if e.replies > 0 {
				answered = e
			}
		}
		return answered != nil
	}
	expected := fmt.Sprintf("the reply to an echo of %d bytes", size)
	for range echoTries {
		e := s.echoes.request(size)
		sent = append(sent, e)
		if err := s.deliver(c, c.segment(e.message())); err != nil {
			return nil, during(err, "for an echo of %d bytes", size)
		}
		switch s.await(patience/echoTries, done); {
		case answered != nil && answered.damaged:
			return nil, failed(expected, "a reply with other data")
		case answered != nil:
			return answered, nil
		case c.state == closed:
			return nil, failed(expected, "the connection ended by %s", c.fate())
		}
	}
	return nil, failed(expected, "the request acknowledged, but no reply in %v", patience)
}

// fence proves that c still works. Since messages keep their order, it also
// proves that any reply to an earlier one has come.
func (s *session) fence(c *conn) error {
	_, err := s.ping(c, smallEcho)
	return err
}
