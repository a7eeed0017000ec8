package gid

import "ipoibd/roce"

// Audience is where a broadcast goes. It is rebuilt, never changed: queued
// datagrams point into it.
//
// RoCE has no subnet manager to keep multicast groups, so every IP group is
// treated as broadcast, and the kernels sort it out.
type Audience struct {
	Parts []Listeners
	// PathMTU is the least among the hosts that are up.
	PathMTU roce.PathMTU
	// Overhead is as in [Entry].
	Overhead int
}

// Listeners are destinations of one entry.
type Listeners struct {
	From *Entry
	// Live has the entry's multicast group, and the hosts that need a copy of
	// their own. Silent has those of them that do not answer.
	Live, Silent []roce.GID
	// Turn is that of the source port for the live ones, and Single is as in [roce.Path].
	Turn   Turn
	Single bool
}

// Header returns the outer header for the live or the silent ones, without a destination.
func (l *Listeners) Header(use Use) roce.Path {
	header := l.From.Header(use, 0, roce.GID{})
	if use == Datagram {
		header.SrcPort, header.Single = l.From.SourcePort(use, 0, l.Turn), l.Single
	}
	return header
}

// Copies returns how many packets one broadcast takes.
func (a *Audience) Copies() (n int) {
	for _, part := range a.Parts {
		n += len(part.Live) + len(part.Silent)
	}
	return n
}
