package rc

// assembly joins packets into a message. No packet tells how long its message
// is, so the buffer starts at a guess, grows once if that was too low, and is
// swapped for a smaller one at the end if it was too high. A run of messages of
// one size is never copied twice.
type assembly struct {
	open   bool
	length int      // so far
	buffer *Message // nil if the message is being dropped
}

// reserve makes the buffer hold size bytes, and reports false if the pool has no room.
func (a *assembly) reserve(pool *Pool, size int) bool {
	m := pool.getReceive(size)
	if m == nil {
		return false
	}
	if a.buffer != nil {
		copy(m.Data, a.buffer.Data[:a.length])
		pool.Put(a.buffer)
	}
	a.buffer = m
	return true
}

func (a *assembly) memory() int {
	if a.buffer == nil {
		return 0
	}
	return cap(a.buffer.Data)
}

// lacks reports whether n more bytes would overrun the buffer.
func (a *assembly) lacks(n int) bool { return a.buffer != nil && a.length+n > cap(a.buffer.Data) }

func (a *assembly) add(payload []byte) {
	if a.buffer != nil {
		copy(a.buffer.Data[a.length:a.length+len(payload)], payload)
	}
	a.open = true
	a.length += len(payload)
}

// finish returns the message, or nil if it was dropped.
func (a *assembly) finish(pool *Pool) *Message {
	if a.buffer != nil && classOf(a.length) < classOf(cap(a.buffer.Data)) {
		a.reserve(pool, a.length) // if that fails, the large one will do
	}
	m := a.buffer
	if m != nil {
		m.Data = m.Data[:a.length]
	}
	*a = assembly{}
	return m
}

// drop gives up the buffer. The rest of the message is still counted.
func (a *assembly) drop(pool *Pool) {
	if a.buffer != nil {
		pool.Put(a.buffer)
		a.buffer = nil
	}
}
