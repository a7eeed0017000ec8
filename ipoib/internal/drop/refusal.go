package drop

import (
	"cmp"
	"slices"
	"time"

	"ipoibd/roce"
)

// refusalLifetime is how long a refusal stays in view after its last packet.
const refusalLifetime = 10 * time.Minute

// Refusal counts the packets from one source that were dropped for one reason.
type Refusal struct {
	Source roce.GID
	Reason Reason
	Count  uint64
	Last   roce.Time
}

// Refusals keeps the latest refusals. Strangers have a table of their own, so
// that no number of them can hide what happens to a peer. It holds no pointer.
type Refusals struct {
	admitted  [32]Refusal
	strangers [16]Refusal
}

// Note counts a packet from a source, which is admitted if it is let onto the link.
func (r *Refusals) Note(now roce.Time, source roce.GID, reason Reason, admitted bool) {
	table := r.strangers[:]
	if admitted {
		table = r.admitted[:]
	}
	merge(table, &Refusal{source, reason, 1, now})
}

// Add adds o to r.
func (r *Refusals) Add(o *Refusals) {
	for i := range o.admitted {
		merge(r.admitted[:], &o.admitted[i])
	}
	for i := range o.strangers {
		merge(r.strangers[:], &o.strangers[i])
	}
}

// merge adds to a refusal's entry, or else puts it in the place of the oldest.
func merge(table []Refusal, more *Refusal) {
	if more.Count == 0 {
		return
	}
	oldest := &table[0]
	for i := range table {
		e := &table[i]
		if e.Reason == more.Reason && e.Source == more.Source {
			e.Count, e.Last = e.Count+more.Count, max(e.Last, more.Last)
			return
		}
		if e.Count == 0 || oldest.Count != 0 && e.Last < oldest.Last {
			oldest = e
		}
	}
	if oldest.Count == 0 || oldest.Last <= more.Last {
		*oldest = *more
	}
}

// Recent returns the refusals that are still in view, newest first.
func (r *Refusals) Recent(now roce.Time) []Refusal {
	all := slices.DeleteFunc(slices.Concat(r.admitted[:], r.strangers[:]), func(e Refusal) bool {
		return e.Count == 0 || now.Sub(e.Last) >= refusalLifetime
	})
	slices.SortStableFunc(all, func(a, b Refusal) int { return cmp.Compare(b.Last, a.Last) })
	return all
}
