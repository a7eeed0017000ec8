package engine

import "ipoibd/roce"

// A socket that is full of small packets is read several times in one turn. What
// waits there may be the answers for which timers are about to fire, and a busy
// host that resends before it reads falls further and further behind.
const (
	maxReads     = 8
	maxReadBytes = 256 << 10
)

// reading counts what one socket has given in this turn.
type reading struct {
	full         int // trains in a read that may have left more
	reads, bytes int
}

// again reports whether to read the same socket once more, and if not starts afresh.
func (r *reading) again(trains []roce.Train) bool {
	for i := range trains {
		r.bytes += len(trains[i].Data)
	}
	if r.reads++; len(trains) == r.full && r.reads < maxReads && r.bytes < maxReadBytes {
		return true
	}
	r.reads, r.bytes = 0, 0
	return false
}
