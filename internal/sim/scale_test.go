package sim

import (
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/roce"
)

// newStar connects the first host to so many others, which know only it.
func newStar(t testing.TB, peers int) *sim {
	s := newSim(1)
	s.batch = roce.NewBatch(128<<10, 64)
	config := settings{kind: ipoibd, mtu: ipoib.MaxMTU, linkMTU: 1500, lanes: 1, workers: 1}
	hub := s.addHost(true, config)
	config.peers = []netip.Addr{hub.underlay}
	for range peers {
		hub.peers = append(hub.peers, s.addHost(true, config).underlay)
	}
	for _, h := range s.hosts {
		h.start()
	}
	s.run(time.Second)
	exchange(t, s, 1000)
	return s
}

// exchange has every peer send to the hub at once, and the hub to each.
func exchange(t testing.TB, s *sim, size int) {
	t.Helper()
	var sent []*record
	for way := range 2 {
		for _, h := range s.hosts[1:] {
			pair := [2]*host{h, s.hosts[0]}
			sent = append(sent, s.ledger.send(pair[way], pair[1-way], 0, size))
		}
		s.run(time.Second)
	}
	if lost := slices.DeleteFunc(sent, func(r *record) bool { return r.arrived }); s.err != nil || len(lost) > 0 {
		t.Fatalf("%d packets were lost (%v)", len(lost), s.err)
	}
}

// hubBytes ends a run, and returns how much memory its hub had.
func hubBytes(s *sim) int {
	live := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	device := s.hosts[0].stack.(*daemon).device
	*s = sim{}
	with := live()
	runtime.KeepAlive(device)
	return with - live()
}

func TestOneHostHoldsAThousandPeers(t *testing.T) {
	const peers = 1000
	s := newStar(t, peers)
	s.run(time.Minute)
	exchange(t, s, 9000)

	link := s.hosts[0].stack.(*daemon).status().Interfaces[0]
	connected := 0
	for _, p := range link.Peers {
		if p.Up && len(p.Connections) == 1 && p.Connections[0].State == "established" {
			connected++
		}
	}
	if setUps := link.Counters.CM.SetupTime.Count; connected != peers || setUps != peers {
		t.Errorf("%d peers are up and connected, after %d set-ups; want %d of each", connected, setUps, peers)
	}
	// This charges the peers with the device's fixed cost and its free buffers too.
	if each := hubBytes(s) / peers; each <= 0 || each > 32<<10 {
		t.Errorf("an idle peer costs %d bytes, want under 32 KiB", each)
	}
}

// meter drives a star's data path directly, so that only the hub is timed.
type meter struct {
	*sim
	hub     *daemon
	next    int
	replies *roce.Batch
	packet  []byte

	spent   time.Duration
	packets int
}

func newMeter(b *testing.B, peers int) *meter {
	s := newStar(b, peers)
	return &meter{
		sim: s, hub: s.hosts[0].stack.(*daemon), replies: roce.NewBatch(128<<10, 64),
		packet: slices.Clone(s.ledger.build(&record{flowKey: flowKey{from: s.hosts[0], to: s.hosts[1]}, size: 1000})),
	}
}

// step has the hub send a packet to each of the next ten peers, and get one back.
func (m *meter) step() {
	const peersAtOnce = 10
	m.now = m.now.Add(20 * time.Microsecond)
	hub := m.hub.workers[0]
	start := time.Now()
	for range peersAtOnce {
		m.next = m.next%(len(m.hosts)-1) + 1
		m.write(hub, m.hosts[m.next])
	}
	m.work(m.hub, m.batch)
	m.spent += time.Since(start)

	for len(m.batch.Trains()) > 0 {
		for _, t := range m.batch.Trains() {
			peer := m.fabric.byGID[t.Path.Dst].stack.(*daemon)
			peer.workers[0].Receive(m.now, &t)
			for range received(peer.workers[0]) {
				m.write(peer.workers[0], m.hosts[0])
			}
			m.work(peer, m.replies)
		}
		m.batch.Reset()

		start = time.Now()
		trains := m.replies.Trains()
		for i := range trains {
			hub.Receive(m.now, &trains[i])
		}
		m.packets += 2 * received(hub)
		m.work(m.hub, m.batch)
		m.spent += time.Since(start)
		m.replies.Reset()
	}
}

func (m *meter) write(w *ipoib.Worker, to *host) {
	*(*[4]byte)(m.packet[16:]) = to.overlay.As4()
	w.Send(m.now, 0, copy(w.Buffer(), m.packet))
}

func (m *meter) work(d *daemon, batch *roce.Batch) {
	w := d.workers[0]
	if w.Advance(m.now); w.NeedsControl() || d.device.Deadline() <= m.now {
		d.device.Control(m.now)
	}
	w.Transmit(m.now, batch)
}

func received(w *ipoib.Worker) (n int) {
	for _, _, ok := w.NextPacket(); ok; _, _, ok = w.NextPacket() {
		n++
	}
	return n
}

// BenchmarkPeers gives one host's cost of sending or receiving a 1000-byte
// packet and its ACK, when the packets go round 10 peers and round 1,000. The
// two take turns. The peers run on the same core and share its caches.
func BenchmarkPeers(b *testing.B) {
	const stepsPerTurn = 2000
	few, many := newMeter(b, 10), newMeter(b, 1000)
	for b.Loop() {
		for _, m := range []*meter{few, many} {
			before := m.packets
			for range stepsPerTurn {
				m.step()
			}
			if got := m.packets - before; got != 20*stepsPerTurn {
				b.Fatalf("%d packets of %d got through", got, 20*stepsPerTurn)
			}
		}
	}
	cost := func(m *meter) float64 { return float64(m.spent) / float64(m.packets) }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(cost(few), "ns/packet@10")
	b.ReportMetric(cost(many), "ns/packet@1000")
	b.ReportMetric(cost(many)/cost(few), "ratio")
}

// BenchmarkIdlePeer gives the memory that a connected, idle peer adds.
func BenchmarkIdlePeer(b *testing.B) {
	var each float64
	for b.Loop() {
		each = float64(hubBytes(newStar(b, 1000))-hubBytes(newStar(b, 10))) / 990
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(each, "B/peer")
}
