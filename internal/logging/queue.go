package logging

import (
	"bytes"
	"context"
	"io"
	"sync"
	"sync/atomic"
)

// maxQueued is how many bytes of lines may wait.
const maxQueued = 256 << 10

var lost atomic.Uint64

// Lost returns how many lines this process has dropped, or failed to write.
func Lost() uint64 { return lost.Load() }

// A Queue is a writer that never waits. Each Write is one line. When it is full
// it drops the oldest, so that the last words of a failing daemon survive.
type Queue struct {
	out io.Writer

	mu       sync.Mutex
	lines    [][]byte
	size     int
	gap      uint64                  // lines lost since the last one written
	announce func(gap uint64) []byte // makes the line that stands in for those
	drained  chan struct{}           // nil unless drain runs
}

// NewQueue returns a queue that writes to out.
func NewQueue(out io.Writer) *Queue { return &Queue{out: out} }

func (q *Queue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.lines) > 0 && q.size+len(line) > maxQueued {
		q.pop()
		q.gap++
		lost.Add(1)
	}
	q.lines, q.size = append(q.lines, bytes.Clone(line)), q.size+len(line)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
	return len(line), nil
}

// Flush waits until every line has been written, or ctx ends.
func (q *Queue) Flush(ctx context.Context) {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained != nil {
		select {
		case <-drained:
		case <-ctx.Done():
		}
	}
}

func (q *Queue) pop() []byte {
	line := q.lines[0]
	q.lines[0] = nil
	q.lines, q.size = q.lines[1:], q.size-len(line)
	return line
}

func (q *Queue) drain() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.lines) > 0 {
		line := q.pop()
		if gap := q.gap; gap > 0 && q.announce != nil && q.emit(q.announce(gap)) {
			q.gap -= gap
		}
		if !q.emit(line) {
			q.gap++
			lost.Add(1)
		}
	}
	close(q.drained)
	q.drained = nil
}

// emit lets go of the lock while it writes. A write holds one line, which a
// pipe then keeps apart from the lines of other processes.
func (q *Queue) emit(line []byte) (ok bool) {
	q.mu.Unlock()
	defer q.mu.Lock()
	_, err := q.out.Write(line)
	return err == nil
}
