package daemon

const (
	// singleReads is the number of turns that read only one packet before a full batch is tried again.
	singleReads = 7
	// A read of more than maxInteractiveBytes is taken to be part of a bulk transfer.
	maxInteractiveBytes = 2048
	// maxDoublings lets a turn read several times as much as one batch sends.
	maxDoublings = 4
	// minDoublingSize is the least average packet size for which the limit doubles. Smaller
	// packets fit in one batch even at the highest limit.
	minDoublingSize = batchBytes / (readPackets << maxDoublings)
)

// A readLimit decides how much to read from a TUN in one turn.
//
// In request and reply traffic each packet arrives alone. Trying to read a second one
// would then only delay the first by a system call.
//
// The TUN's queue is first in, first out, so a backlog there delays every flow. While
// turns leave one behind, the limit doubles until the worker reads faster than it can
// send. That moves the backlog to the connections' fair queues. It does not double for
// small packets: the worker would still send all that it reads, only in longer bursts,
// which overflow the socket of the program that receives them.
type readLimit struct {
	singleReadsLeft int
	doublings       int
}

// packets returns the most packets that the next turn should read.
func (l *readLimit) packets() int {
	if l.singleReadsLeft > 0 {
		return 1
	}
	return readPackets << l.doublings
}

// bytes returns the most bytes that the next turn should read.
func (l *readLimit) bytes() int { return readBytes << l.doublings }

// update records how many packets and bytes a turn has read.
func (l *readLimit) update(packets, bytes int) {
	backlog := packets >= readPackets<<l.doublings || bytes >= l.bytes()
	small := bytes < packets*minDoublingSize
	if backlog && !small {
		l.doublings = min(l.doublings+1, maxDoublings)
	} else {
		l.doublings = 0
	}
	switch {
	case packets == 0:
	case packets > 1 || bytes > maxInteractiveBytes:
		l.singleReadsLeft = 0
	case l.singleReadsLeft > 0:
		l.singleReadsLeft--
	default:
		l.singleReadsLeft = singleReads
	}
}
