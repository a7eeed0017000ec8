package config

import (
	"bytes"
	"errors"
	"io"
	"math"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

// The YAML library builds the whole tree before we see any of it, and has no
// limit but on depth. One byte of text can cost it 700 of memory, in nodes,
// in tokens that it looks ahead at, or in comments. So we watch the heap, and
// stop feeding it when it has taken too much. Long lists do not count: see longlist.go.
const (
	maxKept = 30 << 20
	// Tokens that the library has queued become nodes without another read, so
	// maxKept would see them too late. A growing queue leaves garbage, though.
	maxAllocated = 56 << 20
	// A text this short stays within both, whatever it holds.
	harmlessSize = 16 << 10
	// maxTagBytes bounds the copies of a %TAG prefix, of which each tag gets one.
	maxTagBytes = 4 << 20
	sip         = 512 // bytes between two looks at the heap
)

var errTooCostly = errors.New("holds far more values than a configuration does; check the path given to --config, and remove repeated items")

// heap is the state of the whole process's heap, in bytes.
type heap struct {
	mapped    int64 // as the runtime's memory limit counts it
	objects   int64 // with the garbage
	live      int64 // at the last collection
	allocated int64 // ever
}

func readHeap() heap {
	s := []metrics.Sample{
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/gc/heap/live:bytes"}, {Name: "/gc/heap/allocs:bytes"},
	}
	metrics.Read(s)
	n := func(i int) int64 { return int64(s[i].Value.Uint64()) }
	return heap{mapped: n(0) - n(1), objects: n(2), live: n(3), allocated: n(4)}
}

var limiting sync.Mutex

// limitGarbage makes the collector work harder instead of doubling a large
// tree's memory, until end is called.
func limitGarbage() (end func()) {
	limiting.Lock()
	before := debug.SetMemoryLimit(math.MinInt64) // which only reads it
	debug.SetMemoryLimit(min(before, readHeap().mapped+maxKept))
	return func() {
		debug.SetMemoryLimit(before)
		limiting.Unlock()
	}
}

// A ration hands text to the YAML library for as long as that is affordable.
type ration struct {
	text          *bytes.Reader
	start, latest heap
	exceeded      bool
}

// newRation counts what is kept from the time of before.
func newRation(text []byte, before heap) *ration {
	r := &ration{text: bytes.NewReader(text), start: before, latest: readHeap()}
	r.nextDocument()
	longestPrefix := max(64, maxTagBytes/(1+bytes.Count(text, []byte("!"))))
	for line := range bytes.FieldsFuncSeq(text, isLineBreak) {
		if bytes.HasPrefix(line, []byte("%TAG")) && len(line) > longestPrefix {
			r.exceeded = true
		}
	}
	return r
}

func isLineBreak(r rune) bool {
	return r == '\n' || r == '\r' || r == '\u0085' || r == '\u2028' || r == '\u2029'
}

// nextDocument forgives the garbage of those before.
func (r *ration) nextDocument() { r.start.allocated = r.latest.allocated }

func (r *ration) Read(b []byte) (int, error) {
	if r.text.Size() > harmlessSize {
		r.latest = readHeap()
		r.exceeded = r.exceeded || r.latest.live-r.start.objects > maxKept || r.latest.allocated-r.start.allocated > maxAllocated
	}
	if r.exceeded {
		return 0, errTooCostly
	}
	return io.LimitReader(r.text, sip).Read(b)
}
