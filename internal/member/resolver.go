package member

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	lookupInterval = 30 * time.Second
	firstRelookup  = time.Second // after a failure; it doubles up to lookupInterval
)

// A Resolver looks names up again and again, on a goroutine of its own. Its
// methods are for one other goroutine.
type Resolver struct {
	rounds  chan Directory
	cancel  context.CancelFunc
	running sync.WaitGroup
	last    Directory // the latest round delivered; the goroutine's, while that runs
}

// NewResolver returns a resolver that waits for [Resolver.Follow].
func NewResolver() *Resolver {
	return &Resolver{rounds: make(chan Directory), cancel: func() {}}
}

// Rounds delivers a directory after each round over all the names.
func (r *Resolver) Rounds() <-chan Directory { return r.rounds }

// Follow replaces the names, and starts a round at once.
func (r *Resolver) Follow(names []string) {
	r.Stop()
	ctx, cancel := context.WithCancel(context.Background())
	r.cancel = cancel
	r.running.Go(func() { r.run(ctx, names) })
}

// Stop ends the look-ups. No round is delivered after it returns.
func (r *Resolver) Stop() {
	r.cancel()
	r.running.Wait()
}

func (r *Resolver) run(ctx context.Context, names []string) {
	backoff := firstRelookup
	for {
		round := Resolve(ctx, names, r.last)
		select {
		case r.rounds <- round:
			r.last = round
		case <-ctx.Done():
			return
		}
		if len(names) == 0 {
			return
		}
		wait := lookupInterval
		if slices.ContainsFunc(names, func(name string) bool { return round[name].Err != nil }) {
			wait, backoff = backoff, min(2*backoff, lookupInterval)
		} else {
			backoff = firstRelookup
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// A Change is news of a name, with its present entry.
type Change struct {
	Kind ChangeKind
	Name string
	Entry
}

// ChangeKind tells changes apart.
type ChangeKind int

// The kinds of change.
const (
	Resolved ChangeKind = iota // the name has other addresses than before
	Failing                    // look-ups have begun to fail; any addresses are kept
	Gone                       // the name no longer exists, and has lost its addresses
)

// Since returns how d differs from an earlier directory, in order of name.
func (d Directory) Since(earlier Directory) (changes []Change) {
	for _, name := range slices.Sorted(maps.Keys(d)) {
		is, was := d[name], earlier[name]
		switch moved := !slices.Equal(is.Addresses, was.Addresses); {
		case moved && is.Err != nil:
			changes = append(changes, Change{Gone, name, is})
		case moved:
			changes = append(changes, Change{Resolved, name, is})
		case is.Err != nil && was.Err == nil:
			changes = append(changes, Change{Failing, name, is})
		}
	}
	return changes
}
