package secure

const (
	windowWords = 64
	// windowSpan is how far behind the highest counter one is refused unseen. It
	// is a word short of the ring, whose newest word is only partly used.
	windowSpan = (windowWords - 1) * 64
)

// window remembers which counters of a stream have been seen, in the ring of RFC 6479.
type window struct {
	highest uint32
	seen    [windowWords]uint64
}

// take reports whether n is new, and remembers it.
func (w *window) take(n uint32) bool {
	if n > w.highest {
		for i := range min(n/64-w.highest/64, windowWords) {
			w.seen[(w.highest/64+1+i)%windowWords] = 0
		}
		w.highest = n
	}
	word, bit := &w.seen[n/64%windowWords], uint64(1)<<(n%64)
	if w.highest-n >= windowSpan || *word&bit != 0 {
		return false
	}
	*word |= bit
	return true
}
