package underlay

import "ipoibd/roce"

const (
	// maxReads is how often one socket may be read in a turn. A socket that is full
	// of small packets needs several reads. They may be the acknowledgements for which
	// timers are about to fire, and a host that resends before it reads falls further behind.
	maxReads = 8
	// readBytes is the target size of one read. More data would be evicted from the
	// CPU's cache before it was used.
	readBytes = 256 << 10
	// A socket is not read again in a turn once it has given turnBytes. That is about as much
	// as a turn sends. With less, acknowledgements would wait ever longer in a busy host's socket.
	turnBytes = 1 << 20
)

// A readBudget decides how many trains to read from a socket at once, and when
// to move on to the next socket.
type readBudget struct {
	capacity     int // the most trains that one read can take
	trains       int // how many the next read should ask for
	reads, bytes int // used by the present socket in this turn
}

func newReadBudget(capacity int) readBudget { return readBudget{capacity: capacity, trains: capacity} }

// record accounts for one read, and reports whether to read the same socket again.
// If not, it resets the budget for the next socket.
func (r *readBudget) record(trains []roce.Train) (again bool) {
	full := len(trains) == r.trains
	bytes := 0
	for i := range trains {
		bytes += len(trains[i].Data)
	}
	if len(trains) > 0 {
		r.trains = min(r.capacity, readBytes*len(trains)/max(bytes, 1))
	}
	r.reads++
	r.bytes += bytes
	if full && r.reads < maxReads && r.bytes < turnBytes {
		return true
	}
	r.reads, r.bytes = 0, 0
	return false
}
