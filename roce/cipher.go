package roce

// SealLen is what a [Cipher] adds to a packet. It counts towards the path MTU.
const SealLen = 24

// Cipher protects packets between their encoding and their ICRC. A packet here
// runs from its BTH to its pad, and its payload starts at headerLen.
//
// Paths go by value, since a pointer would move the caller's to the heap.
type Cipher interface {
	// Seals reports whether packets for a path grow.
	Seals(path Path) bool
	// AlsoClear reports whether a broadcast needs a second copy in clear text.
	AlsoClear(path Path) bool
	// Seal works in place, and finds room for SealLen more bytes behind the
	// packet. It returns the new length, or 0 to have the packet dropped.
	Seal(path Path, packet []byte, headerLen int) int
	// Open works in place too, and returns the new length.
	Open(path Path, packet []byte, headerLen int) (int, error)
}

// SetCipher has b seal what is added from now on. Nil is no cipher.
func (b *Batch) SetCipher(c Cipher) { b.cipher = c }

// Overhead returns how much of the path MTU the cipher takes on a path.
func (b *Batch) Overhead(path *Path) int {
	if b.cipher != nil && b.cipher.Seals(*path) {
		return SealLen
	}
	return 0
}

// addSealed learns the packet's length only by sealing it, so it asks for the
// most room that it could need.
func (b *Batch) addSealed(path *Path, p *Packet) bool {
	n, copies := p.Len(), 1
	if p.DestQPN == MulticastQPN && b.cipher.AlsoClear(*path) {
		copies = 2
	}
	if len(b.buf)+copies*(n+SealLen) > cap(b.buf) || len(b.trains)+copies > b.maxTrains {
		return false
	}
	if copies == 2 {
		b.stage(p, n)
		b.commit(path, n)
	}
	if n = b.cipher.Seal(*path, b.stage(p, n), layouts[p.Opcode].len()); n > 0 {
		b.commit(path, n+icrcLen)
	}
	return true
}

// SetCipher has r open packets, which changes their train. It outlasts Reset.
func (r *Reader) SetCipher(c Cipher) { r.cipher = c }

func (r *Reader) open(p *Packet, packet []byte) error {
	n, err := r.cipher.Open(r.train.Path, packet, layouts[packet[0]].len())
	if err != nil {
		return err
	}
	p.Sealed = n < len(packet)
	return p.decode(packet[:n])
}
