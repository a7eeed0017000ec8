package ipoib

import (
	"slices"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// RoCE has no subnet manager to keep multicast groups, so every IP group is
// treated as broadcast, and the kernels sort it out.

// audience is where a link's broadcasts go. It is rebuilt, never changed:
// queued datagrams point into it.
type audience struct {
	stale  bool
	groups []listeners
	// pathMTU is the least among the hosts that are up.
	pathMTU    roce.PathMTU
	nextSurvey roce.Time
}

// listeners are the destinations of one GID: its multicast group, and the peers
// that get a copy of their own.
type listeners struct {
	from  *GIDEntry
	paths []roce.Path
}

func (g listeners) datagram(from roce.UD) datagram {
	return datagram{from: from, qpn: roce.MulticastQPN, many: g.paths}
}

// groupSender returns the one GID that sends to a group on a device, or nil.
// A second would bring every packet twice to hosts with both.
func (l *link) groupSender(device string) *GIDEntry {
	for _, e := range l.gids {
		if _, ok := l.config.GroupFor(e.Address.Addr()); ok && e.Device == device {
			return e
		}
	}
	return nil
}

func (l *link) reachesByGroup(p *peer) bool {
	e, a := l.groupSender(p.gid.Device), p.key.Remote.Addr()
	return e != nil && e.Address.Addr().Is4() == a.Is4() &&
		(l.listed[p.key.Remote] || a.IsLinkLocalUnicast() || p.gid.Address.Contains(a))
}

func (l *link) listeners() *audience {
	a := &l.audience
	if !a.stale {
		return a
	}
	*a = audience{pathMTU: roce.MaxPathMTU, nextSurvey: a.nextSurvey}
	// A host that is known from several GIDs gets one copy, from one that it answers.
	chosen := make(map[roce.GID]*peer)
	for _, p := range l.peerList {
		if c := chosen[p.key.Remote]; c == nil || p.up && !c.up {
			chosen[p.key.Remote] = p
		}
	}
	for _, e := range l.gids {
		g := listeners{from: e}
		if l.groupSender(e.Device) == e {
			group, _ := l.config.GroupFor(e.Address.Addr())
			g.paths = append(g.paths, l.device.path(e, 0, roce.GIDOf(group)))
		}
		for _, p := range l.peerList {
			if p.gid != e {
				continue
			}
			if p.up {
				a.pathMTU = min(a.pathMTU, p.pathMTU())
			}
			if chosen[p.key.Remote] == p && !l.reachesByGroup(p) {
				g.paths = append(g.paths, l.device.path(e, 0, p.key.Remote))
			}
		}
		if len(g.paths) > 0 {
			g.paths = slices.Clip(g.paths)
			a.groups, a.pathMTU = append(a.groups, g), min(a.pathMTU, e.pathMTU())
		}
	}
	return a
}

// broadcast sends an IP packet to all. One too large goes in fragments
// whatever its DF bit says, since nobody can be told of an error.
func (l *link) broadcast(now roce.Time, m outbound) {
	a := l.listeners()
	emit := func(m outbound) {
		for _, g := range a.groups {
			l.post(g.datagram(l.ud), m.data)
		}
	}
	if len(m.data) <= int(a.pathMTU) {
		emit(m)
	} else {
		l.split(m, int(a.pathMTU)-frame.HeaderLen, emit)
	}
	if min(len(m.data), int(a.pathMTU)) > ethernetPathMTU && now >= a.nextSurvey {
		a.nextSurvey = now.Add(surveyInterval)
		for _, p := range l.peerList {
			p.survey(now)
		}
	}
}

// signalAll broadcasts a frame of the link's own, built for each GID that sends it.
func (l *link) signalAll(build func(self frame.LinkAddr) []byte) {
	for _, g := range l.listeners().groups {
		l.signal(g.datagram(l.ud), build(l.addr(g.from.gid())))
	}
}
