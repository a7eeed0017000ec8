package ipoib

// fifo is a queue that stops allocating once it has grown to fit its load.
// Its users bound it.
type fifo[T any] struct {
	ring    []T // the length is a power of two
	head, n int
}

func (q *fifo[T]) len() int { return q.n }

func (q *fifo[T]) front() *T { return &q.ring[q.head] }

func (q *fifo[T]) push(v T) {
	if q.n == len(q.ring) {
		grown := make([]T, max(2*q.n, 4))
		copy(grown[copy(grown, q.ring[q.head:]):], q.ring[:q.head])
		q.ring, q.head = grown, 0
	}
	q.ring[(q.head+q.n)&(len(q.ring)-1)] = v
	q.n++
}

func (q *fifo[T]) pop() (v T, ok bool) {
	if q.n == 0 {
		return v, false
	}
	v, q.ring[q.head] = q.ring[q.head], v
	q.head, q.n = (q.head+1)&(len(q.ring)-1), q.n-1
	return v, true
}
