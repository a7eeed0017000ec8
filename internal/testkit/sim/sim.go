package sim

import (
	"container/heap"
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"ipoibd/roce"
)

// A run fails if it has too many events at one instant, which means that a host is in
// a busy loop. Hosts that start together act together, so each host adds to the limit.
const (
	maxEventsPerInstant = 200_000
	eventsPerHost       = 2000
)

// sim is one run of the simulator: a virtual clock, the scheduled events, and the hosts.
type sim struct {
	now    roce.Time
	random *rand.Rand
	events eventHeap
	serial uint64 // of the latest event

	hosts   []*host
	fabric  fabric
	tracker tracker
	crypto  *cryptoState // nil without encryption
	// batch is shared by all hosts. Each empties it before its turn ends.
	batch *roce.Batch
	// deliver is called for each packet that a host writes to its TUN.
	deliver func(to *host, packet []byte)

	trace io.Writer
	stats Stats
	sent  map[packetKind]int // if not nil, it counts the packets on the wire
	err   error
}

func newSim(seed uint64) *sim {
	s := &sim{now: 1, random: rand.New(rand.NewPCG(seed, 0))}
	s.fabric = fabric{sim: s, latency: 50 * time.Microsecond, byGID: map[roce.GID]*host{}, partitions: map[[2]*host]int{}, ports: map[*host]*port{}}
	s.tracker = tracker{sim: s, newest: map[channel]*record{}, flows: map[flowKey]*record{}}
	s.deliver = s.tracker.delivered
	// Some runs have a small batch, so that it often fills up.
	s.batch = roce.NewBatch(pick(s, 16<<10, 128<<10), pick(s, 8, 64))
	return s
}

// failf stops the run. Only the first failure is reported.
func (s *sim) failf(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf("at %v: %w", time.Duration(s.now), fmt.Errorf(format, args...))
	}
}

func (s *sim) logf(format string, args ...any) {
	if s.trace != nil {
		_, _ = fmt.Fprintf(s.trace, "%12.6f %s\n", time.Duration(s.now).Seconds(), fmt.Sprintf(format, args...))
	}
}

// after schedules a call of do.
func (s *sim) after(d time.Duration, do func()) {
	s.serial++
	heap.Push(&s.events, &event{at: s.now.Add(d), serial: s.serial, do: do})
}

// run advances the clock by d, and runs the events on the way.
func (s *sim) run(d time.Duration) {
	end := s.now.Add(d)
	atOnce := 0 // events at the current instant
	for s.err == nil && len(s.events) > 0 && s.events[0].at <= end {
		e := heap.Pop(&s.events).(*event)
		atOnce++
		if e.at > s.now {
			s.now = e.at
			atOnce = 0
		}
		if atOnce > maxEventsPerInstant+eventsPerHost*len(s.hosts) {
			s.failf("a host is in a busy loop")
		}
		e.do()
	}
	s.now = end
}

// chance returns true with probability p. If p is 0, it uses no random number.
func (s *sim) chance(p float64) bool { return p > 0 && s.random.Float64() < p }

// upTo returns a random duration from 0 to d.
func (s *sim) upTo(d time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(d) + 1))
}

// pick returns one of the choices at random. Repeating a choice makes it more likely.
func pick[T any](s *sim, choices ...T) T { return choices[s.random.IntN(len(choices))] }

type event struct {
	at     roce.Time
	serial uint64
	do     func()
}

// eventHeap orders events by time, and then by the order in which they were scheduled.
type eventHeap []*event

func (a eventHeap) Len() int      { return len(a) }
func (a eventHeap) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *eventHeap) Push(x any)   { *a = append(*a, x.(*event)) }

func (a eventHeap) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].serial < a[j].serial
}

func (a *eventHeap) Pop() any {
	last := len(*a) - 1
	e := (*a)[last]
	(*a)[last] = nil
	*a = (*a)[:last]
	return e
}
