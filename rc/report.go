package rc

import (
	"math/bits"

	"ipoibd/roce"
)

// A report follows the AETH of an acknowledgement on a selective connection
// that has more to say than the AETH can:
//
//	byte 0   flags
//	byte 1…  bitmap of the packets held, least significant bit first
//
// Bit 0 of the bitmap stands for the PSN that the responder expects next.
// Zeros fill the report to a multiple of four bytes.
type report []byte

const (
	// reportDuplicate says that a packet has arrived twice since the last reply.
	reportDuplicate = 0x80

	maxReportLen = 1024
)

// reportSpan returns how many packets a report can cover on a path.
func reportSpan(mtu roce.PathMTU) int { return (min(int(mtu), maxReportLen) - 1) * 8 }

// newReport returns a blank report in buf, with room for span packets.
func newReport(buf []byte, span int) report {
	r := buf[:(1+(span+7)/8+3)&^3]
	clear(r)
	return r
}

func (r report) hold(i int) { r[1+i>>3] |= 1 << (i & 7) }

func (r report) holds(i int) bool { return r[1+i>>3]&(1<<(i&7)) != 0 }

func (r report) duplicate() bool { return len(r) > 0 && r[0]&reportDuplicate != 0 }

// span returns one more than the highest bit that is set, or 0 if none is.
func (r report) span() int {
	for i := len(r) - 1; i > 0; i-- {
		if r[i] != 0 {
			return (i-1)*8 + bits.Len8(r[i])
		}
	}
	return 0
}
