package daemon

import (
	"sync/atomic"

	"ipoibd/internal/config"
	"ipoibd/internal/member"
	"ipoibd/ipoib"
)

// A reporter completes the device's status with what only the daemon knows.
// Any goroutine may use it.
type reporter struct {
	version string
	// unresolved has a list for each interface.
	unresolved atomic.Pointer[[][]ipoib.UnresolvedName]
	// problems has one too, once the interfaces have been set up.
	problems atomic.Pointer[[][]string]
}

func (r *reporter) setNames(interfaces []config.Interface, names member.Directory) {
	all := make([][]ipoib.UnresolvedName, len(interfaces))
	for n, i := range interfaces {
		for _, p := range i.Peers {
			if err := names[p.Name].Err; err != nil {
				all[n] = append(all[n], ipoib.UnresolvedName{Name: p.Name, Error: err.Error()})
			}
		}
	}
	r.unresolved.Store(&all)
}

// of returns what takes a snapshot of p.
func (r *reporter) of(p *plane) func() (ipoib.Status, error) {
	return func() (ipoib.Status, error) {
		s, err := p.status()
		if err != nil {
			return s, err
		}
		s.Version, s.Port = r.version, p.port
		for n, unresolved := range *r.unresolved.Load() {
			s.Interfaces[n].UnresolvedNames = append(s.Interfaces[n].UnresolvedNames, unresolved...)
		}
		if all := r.problems.Load(); all != nil {
			for n, problems := range *all {
				s.Interfaces[n].Problems = append(s.Interfaces[n].Problems, problems...)
			}
		}
		return s, nil
	}
}
