package ipoib

import (
	"container/heap"

	"ipoibd/roce"
)

// Advance runs the connections' timers that are due.
func (w *Worker) Advance(now roce.Time) {
	for w.Deadline() <= now {
		c := w.timers[0]
		// Transmit sets the timer again, so none runs while the network is blocked.
		w.timers.set(c, roce.Never)
		c.qp.Advance(now)
		w.schedule(c)
		if now >= c.nextSuspicion && c.qp.Stalled(now) >= stallLimit {
			c.nextSuspicion = now.Add(stallLimit)
			w.setAside(chore{kind: choreStall, link: c.peer.link, conn: c})
		}
	}
}

// Deadline returns when Advance is next due.
func (w *Worker) Deadline() roce.Time {
	if len(w.timers) == 0 {
		return roce.Never
	}
	return w.timers[0].deadline
}

// timerHeap holds the connections that have a deadline, earliest first.
type timerHeap []*conn

func (h *timerHeap) set(c *conn, deadline roce.Time) {
	c.deadline = deadline
	switch running := c.timerIndex >= 0; {
	case running && deadline == roce.Never:
		heap.Remove(h, c.timerIndex)
	case running:
		heap.Fix(h, c.timerIndex)
	case deadline != roce.Never:
		heap.Push(h, c)
	}
}

func (h *timerHeap) Len() int { return len(*h) }

func (h *timerHeap) Less(i, j int) bool { return (*h)[i].deadline < (*h)[j].deadline }

func (h *timerHeap) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].timerIndex, s[j].timerIndex = i, j
}

func (h *timerHeap) Push(x any) {
	if c, ok := x.(*conn); ok {
		c.timerIndex, *h = len(*h), append(*h, c)
	}
}

func (h *timerHeap) Pop() any {
	s, last := *h, len(*h)-1
	c := s[last]
	c.timerIndex, s[last], *h = -1, nil, s[:last]
	return c
}
