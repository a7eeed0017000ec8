package host

import (
	"cmp"
	"slices"
	"time"

	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

// A host that several local devices reach is sent to by one path from each.
//
// A path that stalls goes on trial, and all are asked. If another answers and it
// does not, it is set aside: its connections close, and their packets take the
// others. It is soon dialled again, and carries packets once that has worked.

const (
	// trialLength is how long a trial stays open for want of any answer.
	trialLength = time.Second
	// grace is how much later than another a path on trial may answer.
	grace = 50 * time.Millisecond
	// redialAfter is how long a path that has lost its connections is left alone.
	redialAfter = time.Second
)

// standing is how one of a host's paths is regarded.
type standing struct {
	trialEnd  roce.Time // or 0
	convicted bool      // another has answered, and the trial ends in its favour
	restUntil roce.Time // or 0
	dialled   bool      // to spread the load, not for want of any connection
}

// spread has the standing of each path of a host that has several.
type spread map[*path.Path]*standing

func (s *spread) of(p *path.Path) *standing {
	if *s == nil {
		*s = spread{}
	}
	if (*s)[p] == nil {
		(*s)[p] = new(standing)
	}
	return (*s)[p]
}

func (s spread) deadline() roce.Time {
	next := roce.Never
	for _, st := range s {
		next = min(next, cmp.Or(st.trialEnd, roce.Never), cmp.Or(st.restUntil, roce.Never))
	}
	return next
}

// try puts p on trial, if there is another path.
func (h *host) try(now roce.Time, view *gid.View, p *path.Path) {
	if len(h.paths) == 1 || h.spread.of(p).convicted {
		return
	}
	h.spread.of(p).trialEnd = now.Add(trialLength)
	for _, o := range h.paths {
		// A host that tells the size of what it answers cannot confuse a search.
		if o.State() != path.Down && (h.greets() || !o.Searching()) {
			h.ask(view, o, 0)
		}
	}
}

// acquit follows an answer by p, which counts against any other that is on trial.
func (h *host) acquit(now roce.Time, p *path.Path) {
	for o, st := range h.spread {
		if o == p {
			st.trialEnd, st.convicted = 0, false
		} else if st.trialEnd != 0 && !st.convicted {
			st.trialEnd, st.convicted, h.witness = now.Add(grace), true, p
		}
	}
}

func (h *host) advanceTrials(now roce.Time) {
	for _, p := range h.paths {
		st := h.spread[p]
		if st == nil {
			continue
		}
		if now >= st.restUntil {
			st.restUntil = 0
		}
		if st.trialEnd == 0 || now < st.trialEnd {
			continue
		}
		if st.convicted && slices.Contains(h.paths, h.witness) && h.witness != p {
			st.restUntil = now.Add(redialAfter)
			if h.reconnect(now, p, errOtherPath); p == h.active {
				h.activate(now, h.witness)
			}
		}
		st.trialEnd, st.convicted = 0, false
	}
}

// sendingPaths returns the paths whose connections take the host's packets.
func (h *host) sendingPaths() []*path.Path {
	return h.onePerDevice(func(p *path.Path) bool { return p.State() >= h.active.State() && h.sendsBy(p) })
}

// dialOthers keeps a connection by every device while there is one by any.
func (h *host) dialOthers(now roce.Time, conns []*Conn) {
	if len(h.paths) == 1 {
		return
	}
	var wanted []*path.Path
	// Or two idle paths would dial each other for ever.
	if h.greets() && slices.ContainsFunc(conns, func(c *Conn) bool { return now.Sub(c.Activity.Used.Get()) < idleLimit/2 }) {
		wanted = h.onePerDevice(func(p *path.Path) bool { return p.State() == path.Live && h.spread.of(p).restUntil == 0 })
	}
	for _, p := range h.paths {
		st, want := h.spread.of(p), slices.Contains(wanted, p)
		if want && !h.hasConns(p) {
			h.engine.Connect(now, p.Key(), h.qpn, p.MTU())
		} else if !want && st.dialled && !h.hasConns(p) && p != h.active {
			h.engine.Disconnect(now, p.Key(), errOtherPath)
		}
		st.dialled = want
	}
}

// onePerDevice returns the best fit path of each local device, the best of all
// first. They go to different addresses where they can, since those may be different NICs.
func (h *host) onePerDevice(fit func(*path.Path) bool) (chosen []*path.Path) {
	candidates := slices.DeleteFunc(slices.Clone(h.paths), func(p *path.Path) bool { return !fit(p) })
	shares := func(p *path.Path) bool {
		return slices.ContainsFunc(chosen, func(o *path.Path) bool { return o.Key().Remote == p.Key().Remote })
	}
	merit := func(p *path.Path) (n int) {
		for _, has := range [...]bool{p.Direct(), !shares(p), h.hasConns(p), p == h.active} {
			if n *= 2; has {
				n++
			}
		}
		return n
	}
	for len(candidates) > 0 {
		best := slices.MaxFunc(candidates, func(a, b *path.Path) int { return merit(a) - merit(b) })
		// Another stack would take us for two hosts. And a routed way to an address that
		// has one already is likely the same wire.
		if len(chosen) > 0 && (!h.greets() || shares(best) && !best.Direct()) {
			break
		}
		chosen = append(chosen, best)
		candidates = slices.DeleteFunc(candidates, func(p *path.Path) bool { return p.Local().Device == best.Local().Device })
	}
	return chosen
}
