package sim

import (
	"ipoibd/internal/wire/frame"
	"ipoibd/roce"
)

// A packetKind says what a packet on the wire is for.
type packetKind string

const (
	dataPacket       packetKind = "data"
	ackPacket        packetKind = "ACK"
	cmPacket         packetKind = "CM"
	helloRequest     packetKind = "hello"
	helloReply       packetKind = "hello reply"
	announcement     packetKind = "ARP probe or announcement"
	broadcastRequest packetKind = "broadcast ARP request"
	unicastRequest   packetKind = "unicast ARP request"
	arpReply         packetKind = "ARP reply"
	otherDatagram    packetKind = "other datagram"
)

// packetKindOf classifies a packet that is in clear text.
func packetKindOf(packet []byte) packetKind {
	switch op := opcodeOf(packet); {
	case op == roce.OpAcknowledge:
		return ackPacket
	case op != roce.OpUDSendOnly:
		return dataPacket
	case destQPNOf(packet) == roce.QP1:
		return cmPacket
	}
	frameType, payload, _ := frame.Parse(packet[bthLen+dethLen:])
	arp, err := frame.ParseARP(payload)
	switch {
	case frameType != frame.TypeARP || err != nil:
		return otherDatagram
	case arp.Op == frame.InARPRequest:
		return helloRequest
	case arp.Op == frame.InARPReply:
		return helloReply
	case arp.Op == frame.ARPReply:
		return arpReply
	case arp.SenderIP == arp.TargetIP || arp.Hello != (frame.Hello{}):
		return announcement
	case destQPNOf(packet) == roce.MulticastQPN:
		return broadcastRequest
	default:
		return unicastRequest
	}
}
