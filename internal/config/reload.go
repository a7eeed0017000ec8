package config

import "slices"

// Reload compares a running configuration with a newly loaded one. It returns
// c with the changes that a running daemon can take, and the keys of those
// that need a restart, such as "port" or "ib0.pkey". Neither input is changed.
func (c Config) Reload(next Config) (applied Config, needRestart []string) {
	applied = c
	applied.DCQCN = next.DCQCN
	applied.Interfaces = slices.Clone(c.Interfaces)
	needRestart = adopt(deviceSettings, &applied, &next, "")

	kept := 0
	for n := range applied.Interfaces {
		i := &applied.Interfaces[n]
		m := slices.IndexFunc(next.Interfaces, func(x Interface) bool { return x.Name == i.Name })
		if m < 0 {
			continue
		}
		kept++
		needRestart = append(needRestart, adopt(interfaceSettings, i, &next.Interfaces[m], i.Name+".")...)
		if len(i.Peers) == 0 && !slices.Equal(i.Bind, next.Interfaces[m].Bind) {
			// The peers gave way to a bind, which has to wait for the restart.
			// Without them, the whole subnet of the old one would be let in.
			i.Peers = c.Interfaces[n].Peers
		}
	}
	if kept != len(c.Interfaces) || kept != len(next.Interfaces) {
		needRestart = append(needRestart, "interfaces")
	}
	return applied, needRestart
}

// adopt copies the live settings, and names the others that differ.
func adopt[T any](settings []setting[T], running, next *T, prefix string) (differ []string) {
	for _, s := range settings {
		switch {
		case s.traits&live != 0:
			s.copy(running, next)
		case !slices.Equal(s.show(running), s.show(next)):
			differ = append(differ, prefix+s.key)
		}
	}
	return differ
}
