package daemon

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"ipoibd/internal/config"
)

const (
	lookupInterval  = 30 * time.Second
	firstRelookup   = time.Second // after a failure; it doubles up to lookupInterval
	lookupTimeout   = 5 * time.Second
	parallelLookups = 16
)

// A resolver looks up peers' names, again and again, away from the supervisor.
type resolver struct {
	answers chan []answer // one for each round over all names
	cancel  context.CancelFunc
	running sync.WaitGroup

	// The supervisor's record of the answers. A name keeps its addresses while look-ups fail.
	known   map[string][]netip.Addr
	failing map[string]bool
}

type answer struct {
	name      string
	addresses []netip.Addr
	err       error
}

func peerNames(cfg config.Config) (names []string) {
	for _, i := range cfg.Interfaces {
		for _, p := range i.Peers {
			if p.Name != "" {
				names = append(names, p.Name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func startResolver(names []string) *resolver {
	r := &resolver{answers: make(chan []answer), cancel: func() {}}
	r.setNames(names)
	return r
}

// setNames starts afresh on these names.
func (r *resolver) setNames(names []string) {
	r.stop()
	ctx, cancel := context.WithCancel(context.Background())
	r.cancel = cancel
	r.running.Go(func() { r.run(ctx, names) })
}

func (r *resolver) stop() {
	r.cancel()
	r.running.Wait()
}

func (r *resolver) run(ctx context.Context, names []string) {
	backoff := firstRelookup
	for {
		answers := lookUp(ctx, names)
		select {
		case r.answers <- answers:
		case <-ctx.Done():
			return
		}
		if len(names) == 0 {
			return
		}
		wait := lookupInterval
		if slices.ContainsFunc(answers, func(a answer) bool { return a.err != nil }) {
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

func lookUp(ctx context.Context, names []string) []answer {
	answers := make([]answer, len(names))
	slots := make(chan struct{}, parallelLookups)
	var lookups sync.WaitGroup
	for i, name := range names {
		slots <- struct{}{}
		lookups.Go(func() {
			defer func() { <-slots }()
			ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
			defer cancel()
			found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
			answers[i] = answer{name: name, addresses: peerAddresses(found), err: err}
		})
	}
	lookups.Wait()
	return answers
}

// peerAddresses keeps the addresses that another host could have, in a fixed
// order. A host's own name often stands for a loopback address.
func peerAddresses(found []netip.Addr) (addresses []netip.Addr) {
	for _, a := range found {
		if a = a.Unmap(); a.IsGlobalUnicast() || a.IsLinkLocalUnicast() {
			addresses = append(addresses, a)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

// learn records a round of answers, and logs what is new in it.
func (d *daemon) learn(answers []answer) {
	r := d.names
	known, failing := make(map[string][]netip.Addr), make(map[string]bool)
	for _, a := range answers {
		known[a.name], failing[a.name] = a.addresses, a.err != nil
		switch {
		case a.err != nil:
			known[a.name] = r.known[a.name]
			if !r.failing[a.name] {
				d.Log.Warn("cannot resolve a peer's name; will keep trying", zap.String("name", a.name), zap.Error(a.err))
			}
		case !slices.Equal(a.addresses, r.known[a.name]):
			d.Log.Info("peer's name resolved", zap.String("name", a.name), zap.Stringers("addresses", a.addresses))
		}
	}
	r.known, r.failing = known, failing
}
