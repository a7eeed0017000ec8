package rc

import "ipoibd/roce"

// A run is consecutive packets that the responder holds beyond a hole. On a
// selective connection each sequence NAK tells of one, in place of the MSN:
//
//	bits 23-11  offset of the first from the NAK's PSN
//	bits 10-0   length
//
// The NAK keeps its standard size and meaning. One with no run asks for go-back-N.
type run struct{ offset, length int }

const (
	runLengthBits = 11
	maxRunLength  = 1<<runLengthBits - 1
	selectiveSpan = 1 << (24 - runLengthBits)

	// tellings is in how many replies a run appears after it has last changed.
	// If all are lost, the requester takes the run for a hole.
	tellings = 3
)

func decodeRun(msn uint32) run {
	return run{offset: int(msn >> runLengthBits), length: int(msn & maxRunLength)}
}

func (r run) encode() uint32 { return uint32(r.offset<<runLengthBits | r.length) }

func (r run) end() int { return r.offset + r.length }

// holdBuffer keeps the packets that arrived ahead of the expected one.
type holdBuffer struct {
	ring    []heldPacket // by PSN; its length is a power of two
	span    int          // packets from the expected to the highest held, or 0
	memory  int          // of the payloads
	replies uint32       // how many replies have told of runs
}

type heldPacket struct {
	payload *Message // nil in a hole
	arrived uint32   // the value of replies when it arrived
	framing
}

func (h *holdBuffer) at(psn roce.PSN) *heldPacket { return &h.ring[int(psn)&(len(h.ring)-1)] }

func (h *holdBuffer) has(expected roce.PSN, ahead int) bool {
	return ahead < h.span && h.at(expected.Add(ahead)).payload != nil
}

func (h *holdBuffer) put(expected roce.PSN, ahead int, f framing, payload *Message) {
	if ahead >= len(h.ring) {
		h.ring = regrow(h.ring, expected, ahead+1)
	}
	*h.at(expected.Add(ahead)) = heldPacket{payload, h.replies, f}
	h.memory += cap(payload.Data)
	h.span = max(h.span, ahead+1)
}

// shift moves past psn, which has just been accepted, and frees it if it was held.
func (h *holdBuffer) shift(psn roce.PSN, pool *Pool) {
	if p := h.at(psn); p.payload != nil {
		h.memory -= cap(p.payload.Data)
		pool.Put(p.payload)
		p.payload = nil
	}
	h.span--
}

func (h *holdBuffer) clear(pool *Pool) {
	for _, p := range h.ring {
		if p.payload != nil {
			pool.Put(p.payload)
		}
	}
	*h = holdBuffer{}
}

// nextNews returns the first run from an offset on that is worth telling of,
// or an empty one. The highest always is, so that each reply has a NAK.
func (h *holdBuffer) nextNews(expected roce.PSN, from int) run {
	for i := max(from, 1); i < h.span; {
		r, fresh := run{offset: i}, false
		for ; r.length < maxRunLength && h.has(expected, i); i++ {
			fresh = fresh || h.replies-h.at(expected.Add(i)).arrived < tellings
			r.length++
		}
		if fresh || i == h.span {
			return r
		}
		if r.length == 0 {
			i++
		}
	}
	return run{}
}
