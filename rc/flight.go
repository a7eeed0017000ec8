package rc

import "ipoibd/roce"

// packetState is what the requester believes of a packet that it has sent.
//
//	state     event                               next
//	inFlight  a NAK reports it                    held
//	inFlight  overtaken, NAK, or timeout          lost
//	lost      resent                              inFlight
//	lost      a NAK reports it after all          held
//	held      the responder asks for it again     lost
//	any       acknowledged                        forgotten
type packetState uint8

const (
	inFlight packetState = iota
	lost
	held
)

// sentPacket is all that is needed to rebuild a packet and to detect its loss.
type sentPacket struct {
	segment
	sentAt roce.Time // of its last transmission
	order  uint64    // of that transmission among all, from 1
	size   uint16    // on the wire
	state  packetState
	resent bool
}

// keptRing is the largest ring that an idle QP keeps: one message's packets at
// the usual path MTU.
const keptRing = 64

// flight holds the unacknowledged packets. Index 0 is the oldest.
type flight struct {
	ring   []sentPacket // by PSN; its length is a power of two
	oldest roce.PSN
	count  int
	bytes  int // of the packets in state inFlight
	lost   int // packets in state lost
	repair int // no lost packet has a lower index

	// These describe the latest transmission.
	order  uint64
	sentAt roce.Time
}

func (f *flight) at(i int) *sentPacket { return &f.ring[(int(f.oldest)+i)&(len(f.ring)-1)] }

// push records the first transmission of the next PSN.
func (f *flight) push(now roce.Time, seg segment, size int) {
	if f.count == len(f.ring) {
		f.ring = regrow(f.ring, f.oldest, f.count+1)
	}
	f.order++
	f.sentAt = now
	*f.at(f.count) = sentPacket{segment: seg, sentAt: now, order: f.order, size: uint16(size)}
	f.count++
	f.bytes += size
}

// pop forgets the oldest packet, and returns its message if that ends with it.
func (f *flight) pop() *Message {
	s := f.at(0)
	f.set(s, held)
	f.oldest = f.oldest.Add(1)
	f.count--
	f.repair = max(f.repair-1, 0)
	if s.final() {
		return s.msg
	}
	return nil
}

func (f *flight) set(s *sentPacket, state packetState) {
	switch s.state {
	case inFlight:
		f.bytes -= int(s.size)
	case lost:
		f.lost--
	case held:
	}
	s.state = state
}

// lose marks packet i for resending.
func (f *flight) lose(i int) {
	f.set(f.at(i), lost)
	f.lost++
	f.repair = min(f.repair, i)
}

// nextLost returns the index of the oldest lost packet. There must be one.
func (f *flight) nextLost() int {
	for f.at(f.repair).state != lost {
		f.repair++
	}
	return f.repair
}

// resend records another transmission of s.
func (f *flight) resend(now roce.Time, s *sentPacket) {
	f.set(s, inFlight)
	f.order++
	f.sentAt = now
	f.bytes += int(s.size)
	s.sentAt = now
	s.order = f.order
	s.resent = true
}

// latest returns the index of the packet in flight that was transmitted last,
// or 0 if none is in flight.
func (f *flight) latest() int {
	index, order := 0, uint64(0)
	for i := range f.count {
		if s := f.at(i); s.state == inFlight && s.order > order {
			index, order = i, s.order
		}
	}
	return index
}

// regrow returns a ring with at least n entries and the content of old, which
// starts at first. Rings are indexed by PSN.
func regrow[T any](old []T, first roce.PSN, n int) []T {
	size := max(len(old), 4)
	for size < n {
		size *= 2
	}
	ring := make([]T, size)
	for i := range old {
		psn := int(first) + i
		ring[psn&(size-1)] = old[psn&(len(old)-1)]
	}
	return ring
}
