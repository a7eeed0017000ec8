package rc

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"ipoibd/roce"
)

// pair is two QPs back to back, with no delay and no allocation of its own.
type pair struct {
	qp       [2]*QP
	pool     *Pool
	counters Counters
	now      roce.Time
	batch    *roce.Batch
	reader   roce.Reader
	packet   roce.Packet
	packets  int
	dropNth  int
	lose     func(*roce.Packet) bool // by default, every dropNth packet
	markNth  int
	arrived  func(*Message)
}

func newPair(mtu roce.PathMTU, selective bool) *pair {
	p := &pair{pool: NewPool(32 << 20), batch: roce.NewBatch(1<<18, 256), arrived: func(*Message) {}}
	p.lose = func(*roce.Packet) bool { return p.dropNth > 0 && p.packets%p.dropNth == 0 }
	a, b := configPair(mtu, selective)
	for i, cfg := range []Config{a, b} {
		cfg.Pool = p.pool
		cfg.Counters = &p.counters
		p.qp[i] = New(0, cfg)
		p.qp[i].requester.congestion.setWindow(testWindow)
	}
	return p
}

// settle runs until all that was queued is acknowledged.
func (p *pair) settle(t testing.TB) {
	for !p.qp[0].Idle() {
		p.now = p.now.Add(10 * us)
		sent := p.turn(t, 0) || p.turn(t, 1)
		if !sent {
			p.now = max(p.now, p.qp[0].Deadline())
		}
	}
}

func (p *pair) turn(t testing.TB, i int) (sent bool) {
	from, to := p.qp[i], p.qp[1-i]
	from.Advance(p.now)
	if from.Err() != nil {
		t.Fatal(from.Err())
	}
	p.batch.Reset()
	from.Transmit(p.now, p.batch, 1<<17)
	trains := p.batch.Trains()
	for i := range trains {
		for p.reader.Reset(&trains[i]); p.reader.More(); {
			if err := p.reader.Next(&p.packet); err != nil {
				t.Fatal(err)
			}
			p.packets++
			lost := p.lose(&p.packet)
			if !lost {
				_ = to.Receive(p.now, &p.packet, p.markNth > 0 && p.packets%p.markNth == 0) // A refused packet counts as lost.
			}
		}
	}
	for m := to.Next(); m != nil; m = to.Next() {
		p.arrived(m)
		p.pool.Put(m)
	}
	return len(trains) > 0
}

func TestSizesAroundEveryMultipleOfThePathMTU(t *testing.T) {
	source := pattern(MaxMessage)
	for mtu := roce.MinPathMTU; mtu <= roce.MaxPathMTU; mtu *= 2 {
		p := newPair(mtu, mtu != 1024)
		var want []byte
		p.arrived = func(m *Message) {
			if !bytes.Equal(m.Data, want) {
				t.Fatalf("path MTU %d: %d bytes arrived as %d others", mtu, len(want), len(m.Data))
			}
		}
		var sent uint64
		for multiple := 0; multiple <= min(MaxMessage, 64*int(mtu)); multiple += int(mtu) {
			for size := max(multiple-4, 0); size <= min(multiple+4, MaxMessage); size++ {
				m := p.pool.Get(size)
				want = source[MaxMessage-size:]
				copy(m.Data, want)
				p.qp[0].Send(p.now, m)
				p.settle(t)
				sent++
			}
		}
		if want := (Counters{MessagesSent: sent, MessagesReceived: sent}); p.counters != want {
			t.Errorf("path MTU %d: counted %+v, want %+v", mtu, p.counters, want)
		}
	}
}

// An estimate that included the wait for a probe would make the next wait longer, without end.
func TestLostRepliesDoNotRaiseTheRTT(t *testing.T) {
	for seed := range uint64(20) {
		rng := rand.New(rand.NewPCG(seed, 0))
		dataLoss := 0.2 * rng.Float64()
		ackLoss := 0.5 * rng.Float64()
		p := newPair(1024, true)
		p.lose = func(packet *roce.Packet) bool {
			switch {
			case packet.Opcode != roce.OpAcknowledge:
				return rng.Float64() < dataLoss
			case packet.Syndrome.IsACK():
				return rng.Float64() < ackLoss
			default:
				return rng.Float64() < 0.5
			}
		}
		var highest time.Duration
		for range 100 {
			p.qp[0].Send(p.now, p.pool.Get(MaxMessage))
			p.settle(t)
			highest = max(highest, p.qp[0].requester.rtt.smoothed)
		}
		if highest > initialReorder {
			t.Errorf("seed %d: the estimate reached %v on a round trip of 10 µs", seed, highest)
		}
	}
}

func TestNoAllocations(t *testing.T) {
	for _, selective := range []bool{false, true} {
		for _, faults := range []bool{false, true} {
			p := newPair(1024, selective)
			if faults {
				p.dropNth = 37
				p.markNth = 1000
			}
			rounds := func() {
				for range 30 {
					for flow, size := range [...]int{65524, 100, 1500} {
						m := p.pool.Get(size)
						m.Flow = uint32(flow)
						p.qp[0].Send(p.now, m)
					}
					p.settle(t)
				}
			}
			for range 8 { // until the pool and the rings have seen their peak
				rounds()
			}
			before := p.counters
			// The count includes the runtime's own goroutines, which allocate now and then.
			n := math.Inf(1)
			for range 3 {
				n = min(n, testing.AllocsPerRun(1, rounds))
			}
			if n != 0 {
				t.Errorf("selective %v, faults %v: %v allocations in 2,000 packets", selective, faults, n)
			}
			if faults && (p.counters.Retransmitted == before.Retransmitted || p.counters.CNPsHandled == before.CNPsHandled) {
				t.Error("the faults drew no resend or no CNP")
			}
		}
	}
}

func TestIdleQPIsSmall(t *testing.T) {
	heap := func() int {
		var s runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&s)
		return int(s.HeapAlloc)
	}
	const n = 100
	var qps []*QP
	shared := newPair(256, true)
	busy := func() {
		p := newPair(256, true)
		p.pool = shared.pool
		p.batch = shared.batch
		p.dropNth = 101
		for _, qp := range p.qp {
			qp.shared.Pool = p.pool
			qp.requester.queue.pool = p.pool
		}
		for flow := range uint32(30) {
			m := p.pool.Get(2000)
			m.Flow = flow
			p.qp[0].Send(p.now, m)
		}
		p.settle(t)
		for _, qp := range p.qp {
			qp.Advance(p.now.Add(trimInterval))
			qps = append(qps, qp)
		}
	}
	busy()
	before := heap()
	for range n {
		busy()
	}
	if each := (heap() - before) / (2 * n); each > 3<<10 {
		t.Errorf("an idle QP takes %d bytes", each)
	}
	runtime.KeepAlive(qps)
}

// BenchmarkTransfer is both ends of a connection, with ICRCs and without sockets.
func BenchmarkTransfer(b *testing.B) {
	for _, bc := range []struct{ size, dropNth int }{{65524, 0}, {65524, 100}, {96, 0}} {
		b.Run(fmt.Sprintf("size=%d/drop=%d", bc.size, bc.dropNth), func(b *testing.B) {
			p := newPair(1024, true)
			p.dropNth = bc.dropNth
			const messages = 8
			b.SetBytes(int64(messages * bc.size))
			b.ReportAllocs()
			for b.Loop() {
				for range messages {
					p.qp[0].Send(p.now, p.pool.Get(bc.size))
				}
				p.settle(b)
			}
		})
	}
}
