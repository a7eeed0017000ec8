package offload

import (
	"bytes"

	"ipoibd/internal/checksum"
)

// maxJoined is the longest packet that a Coalescer makes: all that IPv4 can state.
const maxJoined = 0xffff

// A Coalescer joins consecutive segments of one flow into a super-packet, so
// that the kernel handles them once:
//
//	c.Start(first, work)
//	for c.Add(next, work) {
//	}
//	packet, work := c.Finish()
//
// It joins only what cutting would give back byte for byte, and only packets
// whose checksums are good. Since it holds one run at a time, nothing overtakes.
type Coalescer struct {
	// UDP allows joining UDP as well as TCP.
	UDP bool

	first     []byte
	firstWork Work
	run       Packet // with the first segment's headers; in buffer once it has two
	count     int    // of segments; zero until a second packet is offered
	closed    bool
	buffer    [maxJoined]byte
}

// Start begins a run with any packet, which must stay as it is until
// [Coalescer.Finish]. A packet that stays alone is neither read nor copied.
func (c *Coalescer) Start(b []byte, w Work) {
	c.first, c.firstWork, c.count, c.closed = b, w, 0, false
}

// Add appends a copy of b to the run if b continues it, and reports whether it did.
func (c *Coalescer) Add(b []byte, w Work) bool {
	if c.count == 0 {
		c.open()
	}
	if c.closed {
		return false
	}
	p, ok := c.candidate(b, w)
	if !ok || !c.continues(&p) || !p.intact(w) || c.count == 1 && !c.run.intact(c.firstWork) {
		c.closed = true
		return false
	}
	run := &c.run
	if c.count == 1 {
		run.data = append(c.buffer[:0], run.data...)
	}
	run.data = append(run.data, b[p.payload:]...)
	c.count++
	c.closed = c.count == MaxSegments || p.payloadLen() < run.segment || p.flags()&lastOnly != 0
	if !p.IsUDP() {
		run.data[run.transport+tcpFlags] |= p.flags()
	}
	return true
}

// Finish returns the run as one packet, which is valid until the next Start.
func (c *Coalescer) Finish() ([]byte, Work) {
	if c.count < 2 {
		return c.first, c.firstWork
	}
	run := &c.run
	run.resize(len(c.first))
	be.PutUint16(run.data[run.field():], run.pseudo())
	return run.data, Work(run.segment)
}

func (c *Coalescer) open() {
	var ok bool
	c.run, ok = c.candidate(c.first, c.firstWork)
	c.run.segment, c.count = c.run.payloadLen(), 1
	c.closed = !ok || c.run.flags()&lastOnly != 0
}

// candidate parses b, and reports whether it could be a segment of some run.
func (c *Coalescer) candidate(b []byte, w Work) (Packet, bool) {
	if w != None && w != Checksum {
		return Packet{}, false
	}
	p, err := Parse(b, Checksum)
	switch {
	case err != nil || p.payloadLen() == 0:
		return p, false
	case p.IsUDP():
		return p, c.UDP
	}
	return p, p.flags()&^(lastOnly|flagECE|flagCWR) == flagACK
}

// continues reports whether p is what cutting the run would give next.
func (c *Coalescer) continues(p *Packet) bool {
	run := &c.run
	if p.transport != run.transport || p.payload != run.payload ||
		p.payloadLen() > run.segment || len(run.data)+p.payloadLen() > maxJoined {
		return false
	}
	a, b := run.data, p.data
	same := func(from, to int) bool { return bytes.Equal(a[from:to], b[from:to]) }
	t := run.transport
	if run.isIPv4() {
		if !same(0, ipv4Length) || !same(ipv4Fragment, ipv4Checksum) || !same(ipv4Source, t+portsLen) ||
			be.Uint16(b[ipv4ID:]) != be.Uint16(a[ipv4ID:])+uint16(c.count) {
			return false
		}
	} else if !same(0, ipv6Length) || !same(ipv6Next, t+portsLen) {
		return false
	}
	return run.IsUDP() ||
		be.Uint32(b[t+tcpSequence:]) == be.Uint32(a[t+tcpSequence:])+uint32(run.payloadLen()) &&
			p.flags()&^lastOnly == run.flags()&^flagCWR &&
			same(t+tcpAck, t+tcpFlags) && same(t+tcpWindow, t+tcpChecksum) && same(t+tcpUrgent, run.payload)
}

// flags returns TCP's, and none for UDP.
func (p *Packet) flags() uint8 {
	if p.IsUDP() {
		return 0
	}
	return p.data[p.transport+tcpFlags]
}

// intact reports whether a single segment's checksums are right, as far as they go.
func (p *Packet) intact(w Work) bool {
	field := be.Uint16(p.data[p.field():])
	switch {
	case p.isIPv4() && checksum.Sum(p.data[:p.transport], 0) != 0xffff:
		return false
	case w == Checksum:
		return field == p.pseudo()
	case field == 0 && p.IsUDP(): // it has none, and must not gain one
		return false
	}
	return checksum.Sum(p.data[p.transport:], p.pseudo()) == 0xffff
}
