package roce

import "slices"

// Train is packets that cross the socket interface as one UDP datagram: all
// Segment bytes long, but for the last, which may be shorter. On the wire each
// is a datagram of its own.
type Train struct {
	Path    Path
	Data    []byte
	Segment int
}

// Packets returns how many packets t holds.
func (t *Train) Packets() int {
	if t.Segment <= 0 || t.Segment >= len(t.Data) {
		return 1
	}
	return (len(t.Data) + t.Segment - 1) / t.Segment
}

// Split makes t's ICRCs true for packets that are each sent by themselves, and marks its path so.
func (t *Train) Split() {
	t.Path.Single = true
	for packet := range slices.Chunk(t.Data, t.Segment) {
		newOuter(&t.Path, len(packet)).seal(packet, 0)
	}
}

// What every kernel with UDP segmentation accepts in one send. Older ones count
// the UDP header against their limit of 64 segments.
const (
	maxTrainPackets = 63
	maxTrainLen     = 65507
)

// Batch collects packets for one system call, as trains. Its ICRCs are true if
// each train is sent as one datagram from an unconnected socket that forbids
// fragmentation, for then a packet's IPv4 ID is its place in the train.
type Batch struct {
	buf       []byte
	trains    []Train
	count     int // packets
	sent      int // trains discarded from the front
	maxTrains int
	segmented bool
	cipher    Cipher

	// Of the last train.
	packets int
	open    bool // another packet may join
	outer   outer
}

// NewBatch returns a batch with room for so many bytes and trains.
func NewBatch(bytes, trains int) *Batch {
	return &Batch{
		buf:       make([]byte, 0, max(bytes, maxPacketLen)),
		trains:    make([]Train, 0, trains),
		maxTrains: trains,
		segmented: true,
	}
}

// Add encodes p for path. It reports false, and does nothing, if b is full.
func (b *Batch) Add(path *Path, p *Packet) bool {
	if b.cipher != nil {
		return b.addSealed(path, p)
	}
	n := p.Len()
	if len(b.buf)+n > cap(b.buf) {
		return false
	}
	b.stage(p, n)
	return b.commit(path, n)
}

// stage encodes p, whose length is n, behind all else. It returns the packet without its ICRC.
func (b *Batch) stage(p *Packet, n int) []byte {
	packet := b.buf[len(b.buf) : len(b.buf)+n-icrcLen]
	p.encode(packet)
	return packet
}

// commit gives the staged packet its ICRC and a place in a train, if there is one.
func (b *Batch) commit(path *Path, n int) bool {
	start := len(b.buf)
	if !b.joins(path, n) {
		if len(b.trains) >= b.maxTrains {
			return false
		}
		b.trains = append(b.trains, Train{Path: *path, Data: b.buf[start:start], Segment: n})
		b.packets, b.outer.len = 0, 0
	}
	if b.outer.len != n {
		b.outer = newOuter(path, n)
	}
	b.buf = b.buf[:start+n]
	b.outer.seal(b.buf[start:], uint8(b.packets))

	t := &b.trains[len(b.trains)-1]
	t.Data = t.Data[:len(t.Data)+n]
	b.count++
	b.packets++
	b.open = b.segmented && !path.Single && n == t.Segment && b.packets < maxTrainPackets
	return true
}

func (b *Batch) joins(path *Path, n int) bool {
	if !b.open {
		return false
	}
	t := &b.trains[len(b.trains)-1]
	return n <= t.Segment && len(t.Data)+n <= maxTrainLen && t.Path == *path
}

// Added returns how many packets and bytes b has taken since it was last empty.
func (b *Batch) Added() (packets, bytes int) { return b.count, len(b.buf) }

// Trains returns what is still to be sent. It is valid until b changes.
func (b *Batch) Trains() []Train { return b.trains[b.sent:] }

// Discard removes the first n of [Batch.Trains]. Their room is free again once
// all are gone.
func (b *Batch) Discard(n int) {
	if b.sent += n; b.sent >= len(b.trains) {
		b.Reset()
	}
}

// Reset empties b.
func (b *Batch) Reset() {
	b.buf, b.trains, b.count, b.sent, b.open = b.buf[:0], b.trains[:0], 0, 0, false
}

// Unsegment makes every packet a train of its own, those already added and all
// later ones, for a kernel or device that refuses UDP segmentation.
func (b *Batch) Unsegment() {
	singles := make([]Train, 0, b.maxTrains)
	for _, t := range b.Trains() {
		path := t.Path
		t.Split()
		for packet := range slices.Chunk(t.Data, t.Segment) {
			singles = append(singles, Train{Path: path, Data: packet, Segment: len(packet)})
		}
	}
	b.trains, b.sent, b.segmented, b.open = singles, 0, false, false
}
