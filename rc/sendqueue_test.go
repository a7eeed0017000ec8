package rc

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"time"

	"ipoibd/roce"
)

type testQueue struct {
	sendQueue
	now    roce.Time
	serial uint32
}

func newTestQueue(pool *Pool) *testQueue {
	return &testQueue{sendQueue: sendQueue{pool: pool, counters: new(Counters)}}
}

func (q *testQueue) add(flow uint32, size, count int) {
	for range count {
		m := q.pool.Get(size)
		q.serial++
		binary.BigEndian.PutUint32(m.Data, q.serial)
		m.Flow = flow
		q.push(q.now, m)
	}
}

func (q *testQueue) remove() (flow, serial uint32, size int) {
	m := q.pop(q.now, codelParams{})
	defer q.pool.Put(m)
	return m.Flow, binary.BigEndian.Uint32(m.Data), len(m.Data)
}

func TestSparseFlowPassesBacklog(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	q.add(1, MaxMessage, 20)
	q.add(2, MaxMessage, 20)
	q.remove()
	q.remove()
	for range 10 {
		q.add(3, 100, 1)
		if flow, _, _ := q.remove(); flow != 3 {
			t.Fatalf("flow %d went before the sparse one", flow)
		}
		q.remove()
		q.remove()
	}
}

func TestNoSparseFlowSharesTheBacklogOfAnother(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	rng := rand.New(rand.NewPCG(1, 0))
	for range 16 {
		q.add(rng.Uint32(), flowQuantum+1, 2)
	}
	for range 10_000 {
		q.add(rng.Uint32(), 100, 1)
		f := q.sparseFlow(nil)
		if f == nil {
			t.Fatal("a new flow has joined a bulk flow")
		}
		q.pool.Put(q.popSparse(f))
		// The queue retires empty flows as it sends.
		bulk, _, size := q.remove()
		q.add(bulk, size, 1)
	}
}

func TestTheNumberOfFlowRecordsIsBounded(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	for flow := range uint32(50_000) {
		q.add(flow, 100, 1)
	}
	if most := flowChains*exactFlows + 1<<sharedBits; q.flows > most {
		t.Errorf("%d records, want at most %d", q.flows, most)
	}
}

func TestFlowsShareByBytes(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	q.add(1, MaxMessage, 30)
	q.add(2, 1024, 1900)
	sent := map[uint32]int{}
	for sent[1]+sent[2] < 2<<20 {
		flow, _, size := q.remove()
		sent[flow] += size
	}
	if d := sent[1] - sent[2]; max(d, -d) > 2*MaxMessage {
		t.Errorf("bytes sent by flow: %v", sent)
	}
}

func TestStandingQueueIsSignalled(t *testing.T) {
	for name, tc := range map[string]struct {
		backlog         int
		mark            func([]byte) bool
		marked, dropped bool
	}{
		"dropped":                  {backlog: 10, dropped: true},
		"dropped if not markable":  {backlog: 10, mark: func([]byte) bool { return false }, dropped: true},
		"marked":                   {backlog: 10, mark: func([]byte) bool { return true }, marked: true},
		"a few slow ones are fine": {backlog: 5},
	} {
		q := newTestQueue(NewPool(32 << 20))
		q.mark = tc.mark
		for i := range 100 { // a message takes 10 ms
			q.add(1, MaxMessage, tc.backlog-q.len)
			q.now = q.now.Add(10 * ms)
			q.remove()
			if i < 10 && *q.counters != (Counters{}) {
				t.Fatalf("%s: a burst of 100 ms caused a drop or a mark", name)
			}
		}
		if c := q.counters; c.MarkedQueueDelay > 10 != tc.marked || c.DroppedQueueDelay > 10 != tc.dropped {
			t.Errorf("%s: %d marked and %d dropped", name, c.MarkedQueueDelay, c.DroppedQueueDelay)
		}
	}
}

func TestFloodIsBoundedByDelay(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	q.mark = func([]byte) bool { return true }
	for range 1000 {
		q.add(1, 1000, 3)
		q.now = q.now.Add(10 * ms)
		m := q.pop(q.now, codelParams{})
		if waited := q.now.Sub(m.queued); waited > maxQueueDelay {
			t.Fatalf("a message left after %v", waited)
		}
		q.pool.Put(m)
	}
}

func TestSlowFlowGetsTimeToReact(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	for range 20 { // a message takes 40 ms, and the sender's round trip seven of them
		q.add(1, MaxMessage, 7-q.len)
		q.now = q.now.Add(40 * ms)
		q.remove()
	}
	if n := q.counters.DroppedQueueDelay; n < 1 || n > 4 {
		t.Errorf("%d drops in three round trips", n)
	}
}

func TestOverflowHitsTheLargestFlow(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	q.add(1, 100, 5)
	for range 1000 {
		q.add(2, MaxMessage, 1)
		q.shrinkTo(maxQueued)
	}
	if q.pool.InUse() > maxQueued || int(q.counters.DroppedQueueFull)+q.len != 1005 {
		t.Errorf("%d bytes in %d messages, %d dropped", q.pool.InUse(), q.len, q.counters.DroppedQueueFull)
	}
	for range 5 {
		if flow, _, _ := q.remove(); flow != 1 {
			t.Fatal("the small flow lost a message")
		}
	}
}

func TestQueueKeepsEachFlowInOrder(t *testing.T) {
	for seed := range uint64(20) {
		rng := rand.New(rand.NewPCG(seed, 0))
		q := newTestQueue(NewPool(2 << 20))
		flows, last, removed := 1+rng.Uint32N(1<<rng.IntN(13)), map[uint32]uint32{}, 0
		for step := 0; step < 3000 || q.len > 0; step++ {
			q.now = q.now.Add(time.Duration(rng.IntN(500)) * us)
			if step < 3000 && rng.IntN(5) < 2 {
				q.add(rng.Uint32N(flows), 4+rng.IntN(1<<rng.IntN(16)), 1+rng.IntN(3))
				q.shrinkTo(512 << 10)
			} else if q.len > 0 {
				flow, serial, _ := q.remove()
				if serial <= last[flow] {
					t.Fatalf("seed %d: flow %d is reordered", seed, flow)
				}
				last[flow] = serial
				removed++
			}
		}
		dropped := int(q.counters.DroppedQueueDelay + q.counters.DroppedQueueFull)
		if removed+dropped != int(q.serial) || q.pool.InUse() != 0 || q.bytes != 0 {
			t.Fatalf("seed %d: of %d messages %d left and %d were dropped; %d bytes in use", seed, q.serial, removed, dropped, q.pool.InUse())
		}
	}
}

func TestSparseFlowIsNotDroppedForAnothersDelay(t *testing.T) {
	q := newTestQueue(NewPool(32 << 20))
	for range 50 { // Pings queue up while a long message takes half a second.
		q.add(1, 88, 1)
		q.now = q.now.Add(10 * ms)
	}
	for q.len > 0 {
		q.remove()
	}
	if n := q.counters.DroppedQueueDelay; n > 0 {
		t.Errorf("%d were dropped", n)
	}
}
