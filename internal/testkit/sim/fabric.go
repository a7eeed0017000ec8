package sim

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"ipoibd/internal/wire/mad"
	"ipoibd/roce"
)

var be = binary.BigEndian

// The fabric and the tracker read a packet's fields at fixed offsets, without the product's parser.
const (
	bthLen  = 12
	dethLen = 8
)

func opcodeOf(packet []byte) roce.Opcode { return roce.Opcode(packet[0]) }
func destQPNOf(packet []byte) roce.QPN   { return roce.QPN(be.Uint32(packet[4:]) & 0xffffff) }
func psnOf(packet []byte) roce.PSN       { return roce.PSN(be.Uint32(packet[8:]) & 0xffffff) }

// faults says what the fabric does wrong.
type faults struct {
	// These are the probabilities that a packet is lost, that a CM message is lost, and
	// that a packet is duplicated, is marked with ECN, or reaches the wrong worker.
	loss, cmLoss, duplicate, mark, missteer float64
	// Every packet is delayed by up to jitter. With probability late, it is
	// delayed by up to lateBy more.
	jitter, lateBy time.Duration
	late           float64
	// hopMTU, if set, is the MTU of a switch that drops larger packets without an error.
	hopMTU int
	// bottleneck, if set, is on the way to every host.
	bottleneck bottleneck
}

// fabric is one Ethernet segment.
type fabric struct {
	faults
	sim     *sim
	latency time.Duration
	byGID   map[roce.GID]*host
	// partitions counts the partitions in force from one host to another.
	partitions map[[2]*host]int
	// deadRoute, if set, reports whether the route that a header selects drops everything.
	deadRoute func(*roce.Path) bool
	ports     map[*host]*port
	// lastArrival is when the last packet that is now in flight will arrive.
	lastArrival roce.Time
}

func (f *fabric) send(from *host, t roce.Train) {
	s := f.sim
	t.Data = bytes.Clone(t.Data)
	if t.Segment == 0 {
		t.Segment = len(t.Data)
	}
	to := f.byGID[t.Path.Dst]
	// A train may stay whole, as on a veth. Otherwise each packet has its own faults.
	whole := len(t.Data) == t.Segment || f.bottleneck.rate == 0 && s.chance(0.3)
	for packet := range slices.Chunk(t.Data, t.Segment) {
		s.stats.addPacket(s.now, packet)
		text := s.observe(from, &t.Path, packet)
		s.tracker.transmitted(from, to, text)
		if s.sent != nil {
			s.sent[packetKindOf(text)]++
		}
		if s.trace != nil {
			s.logf("%v > %v  %s", from, t.Path.Dst.Addr(), describe(text))
		}
		if !whole {
			f.route(from, to, roce.Train{Path: t.Path, Data: packet, Segment: len(packet)})
		}
	}
	if whole {
		f.route(from, to, t)
	}
}

// route carries a train to one host, or to a multicast group if to is nil.
func (f *fabric) route(from, to *host, t roce.Train) {
	if to != nil {
		f.carry(from, to, t)
		return
	}
	for _, h := range f.sim.hosts {
		if h != from && h.group == t.Path.Dst.Addr() {
			f.carry(from, h, t)
		}
	}
}

// carry applies the faults to a train, and schedules its arrival if it is not lost.
func (f *fabric) carry(from, to *host, t roce.Train) {
	s := f.sim
	headers := 40 + 8
	if t.Path.Dst.Is4() {
		headers = 20 + 8
	}
	tooBig := headers+t.Segment > min(from.linkMTU, to.linkMTU, cmp.Or(f.hopMTU, to.linkMTU))
	if tooBig || f.loses(from, to, &t) {
		s.logf("    lost")
		return
	}
	transit := f.latency
	if f.bottleneck.rate > 0 {
		delay, ok := f.portTo(to).cross(s, ethernetHeader+headers+len(t.Data))
		if !ok {
			s.stats.Overflows++
			s.logf("    lost to a full queue")
			return
		}
		transit += delay
	}
	if t.Path.Class.ECN() != 0 && s.chance(f.mark) {
		t.Path.Class |= roce.CE
	}
	for again := true; again; again = s.chance(f.duplicate) {
		delay := transit + s.upTo(f.jitter)
		if s.chance(f.late) {
			delay += s.upTo(f.lateBy)
			s.logf("    late by %v", delay)
		}
		f.lastArrival = max(f.lastArrival, s.now.Add(delay))
		s.after(delay, func() {
			if to.stack != nil {
				to.stack.receive(&t)
				to.wake(s.now)
			}
		})
	}
}

// loses decides whether a train is lost to a partition, to a dead route or by chance.
func (f *fabric) loses(from, to *host, t *roce.Train) bool {
	if f.partitions[[2]*host{from, to}] > 0 || f.deadRoute != nil && f.deadRoute(&t.Path) {
		return true
	}
	isCM := destQPNOf(t.Data) == roce.QP1
	return f.sim.chance(f.loss) || isCM && f.sim.chance(f.cmLoss)
}

// portTo returns the state of the bottleneck before h. It is reset when the bottleneck changes.
func (f *fabric) portTo(h *host) *port {
	if p := f.ports[h]; p == nil || p.bottleneck != f.bottleneck {
		f.ports[h] = newPort(f.sim.now, f.bottleneck)
	}
	return f.ports[h]
}

// describe returns a line about a packet for the trace.
func describe(packet []byte) string {
	op, qpn := opcodeOf(packet), destQPNOf(packet)
	if op == roce.OpAcknowledge {
		return fmt.Sprintf("ACK %#02x, QPN %d, PSN %d", packet[bthLen], qpn, psnOf(packet))
	}
	if qpn != roce.QP1 {
		return fmt.Sprintf("opcode %#02x, QPN %d, PSN %d, %d bytes", uint8(op), qpn, psnOf(packet), len(packet))
	}
	if kind := keyMessageType(packet); kind != 0 {
		return fmt.Sprintf("key message %d", kind)
	}
	m, err := mad.Parse(packet[bthLen+dethLen:][:mad.Size])
	if err != nil {
		return err.Error()
	}
	text := fmt.Sprintf("%v %08x/%08x", m.Attribute(), m.Head().LocalCommID, m.Head().RemoteCommID)
	if rej, ok := m.(*mad.REJ); ok {
		return fmt.Sprintf("%s, reason %v", text, rej.Reason)
	}
	return fmt.Sprintf("%s %+v", text, mad.PrivateOf(m).Extension)
}
