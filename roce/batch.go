package roce

import "slices"

// Train is a run of packets that cross the socket interface as one UDP datagram.
// Each is Segment bytes long, except that the last may be shorter. On the wire,
// each packet is a separate datagram.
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

// Split prepares t for sending each packet separately. It recomputes the ICRCs
// for an IPv4 ID of 0, and sets Path.Single.
func (t *Train) Split() {
	t.Path.Single = true
	for packet := range slices.Chunk(t.Data, t.Segment) {
		newOuter(&t.Path, len(packet)).putICRC(packet, 0)
	}
}

// Every kernel with UDP GSO accepts a train within these limits. The kernel's own
// limit is 64 segments, but older ones count the UDP header against it.
const (
	maxTrainPackets = 63
	maxTrainLen     = 65507
)

// Batch collects packets into trains for one system call. Its ICRCs assume that a
// packet's IPv4 ID is its index in the train. That holds if each train is sent as
// one datagram, from an unconnected socket that forbids fragmentation.
type Batch struct {
	buf       []byte
	trains    []Train
	count     int // packets in all trains
	sent      int // trains that were discarded from the front
	maxTrains int
	segmented bool
	cipher    Cipher

	// These describe the last train.
	packets int
	open    bool // whether another packet may join it
	outer   outer
}

// NewBatch returns a batch with the given capacity in bytes and in trains.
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

// stage encodes p, whose length is n, into the free space of the buffer. It returns
// the packet without its ICRC.
func (b *Batch) stage(p *Packet, n int) []byte {
	packet := b.buf[len(b.buf) : len(b.buf)+n-icrcLen]
	p.encode(packet)
	return packet
}

// commit adds the ICRC to the staged packet, and appends the packet to a train. It
// reports false if that needs a new train and the batch has no room for one.
func (b *Batch) commit(path *Path, n int) bool {
	start := len(b.buf)
	if !b.joins(path, n) {
		if len(b.trains) >= b.maxTrains {
			return false
		}
		b.trains = append(b.trains, Train{Path: *path, Data: b.buf[start:start], Segment: n})
		b.packets = 0
		b.outer.len = 0
	}
	if b.outer.len != n {
		b.outer = newOuter(path, n)
	}
	b.buf = b.buf[:start+n]
	b.outer.putICRC(b.buf[start:], uint8(b.packets))

	t := &b.trains[len(b.trains)-1]
	t.Data = t.Data[:len(t.Data)+n]
	b.count++
	b.packets++
	b.open = b.segmented && !path.Single && n == t.Segment && b.packets < maxTrainPackets
	return true
}

// joins reports whether a packet of length n can be appended to the last train.
func (b *Batch) joins(path *Path, n int) bool {
	if !b.open {
		return false
	}
	t := &b.trains[len(b.trains)-1]
	return n <= t.Segment && len(t.Data)+n <= maxTrainLen && t.Path == *path
}

// Added returns how many packets and bytes were added to b since it was last empty.
func (b *Batch) Added() (packets, bytes int) { return b.count, len(b.buf) }

// Trains returns what is still to be sent. It is valid until b changes.
func (b *Batch) Trains() []Train { return b.trains[b.sent:] }

// Discard removes the first n of [Batch.Trains]. Their space is reused only
// after all trains have been discarded.
func (b *Batch) Discard(n int) {
	b.sent += n
	if b.sent >= len(b.trains) {
		b.Reset()
	}
}

// Reset empties b.
func (b *Batch) Reset() {
	b.buf = b.buf[:0]
	b.trains = b.trains[:0]
	b.count = 0
	b.sent = 0
	b.open = false
}

// Unsegment makes each packet a separate train, both those already added and all
// later ones. It is for a kernel or device that refuses UDP GSO.
func (b *Batch) Unsegment() {
	singles := make([]Train, 0, b.maxTrains)
	for _, t := range b.Trains() {
		path := t.Path
		t.Split()
		for packet := range slices.Chunk(t.Data, t.Segment) {
			singles = append(singles, Train{Path: path, Data: packet, Segment: len(packet)})
		}
	}
	b.trains = singles
	b.sent = 0
	b.segmented = false
	b.open = false
}
