package forward

import (
	"container/list"
	"time"

	"ipoibd/rc"
	"ipoibd/roce"
)

const (
	roomMemory = 8 << 20
	// packetOverhead is about what it costs to remember a destination and its first packet.
	packetOverhead = 1 << 10

	// The limits of one line. Once its room is half full, it may grow only to crowdedLineBytes.
	maxLinePackets   = 256
	maxLineBytes     = 1 << 20
	crowdedLineBytes = 16 << 10

	// resolveTimeout is a backstop: the control plane answers within 3 s.
	resolveTimeout = 4 * time.Second
	connectTimeout = 8 * time.Second
)

// room is where packets wait, in a line for each destination. When it is full the
// oldest line gives way, so destinations that never answer cannot keep out a
// new one, which needs only a round trip.
type room struct {
	pool         *rc.Pool
	bytes, limit int
	patience     time.Duration
	lines        list.List // oldest first
}

// line is the packets that wait for one destination.
type line struct {
	packets []packet
	bytes   int
	since   roce.Time
	place   *list.Element
	// dismiss is told of the packets that the room has dropped: for want of
	// space, or else for waiting too long.
	dismiss func(packets int, crowded bool)
}

func newRoom(pool *rc.Pool, limit int, patience time.Duration) room {
	return room{pool: pool, limit: limit, patience: patience}
}

func (l *line) full(r *room) bool {
	return len(l.packets) >= maxLinePackets || l.bytes >= maxLineBytes || l.bytes >= crowdedLineBytes && r.bytes >= r.limit/2
}

// hold takes p, whose message is from the given pool, and reports false if it had to drop it.
func (r *room) hold(now roce.Time, l *line, p packet, from *rc.Pool) bool {
	if l.full(r) {
		from.Put(p.message)
		return false
	}
	cost := cap(p.message.Data) + packetOverhead
	for r.bytes+cost > r.limit && r.oldest() != l {
		r.dismiss(r.oldest(), true)
	}
	if p.message = transfer(p.message, from, r.pool); p.message == nil {
		return false
	}
	if l.place == nil {
		l.since, l.place = now, r.lines.PushBack(l)
	}
	l.packets, l.bytes, r.bytes = append(l.packets, p), l.bytes+cost, r.bytes+cost
	return true
}

func (r *room) oldest() *line { return r.lines.Front().Value.(*line) }

// release empties l. The packets' messages are from the room's pool.
func (r *room) release(l *line) []packet {
	packets := l.packets
	if l.place != nil {
		r.lines.Remove(l.place)
	}
	r.bytes -= l.bytes
	l.packets, l.bytes, l.place = nil, 0, nil
	return packets
}

func (r *room) dismiss(l *line, crowded bool) {
	packets := r.release(l)
	for _, p := range packets {
		r.pool.Put(p.message)
	}
	l.dismiss(len(packets), crowded)
}

func (r *room) deadline() roce.Time {
	if r.lines.Len() == 0 {
		return roce.Never
	}
	return r.oldest().since.Add(r.patience)
}

func (r *room) advance(now roce.Time) {
	for r.deadline() <= now {
		r.dismiss(r.oldest(), false)
	}
}
