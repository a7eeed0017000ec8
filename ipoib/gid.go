package ipoib

import (
	"cmp"
	"crypto/sha256"
	"net/netip"
	"slices"

	"ipoibd/cm"
	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// SetGIDs replaces the GID table. Peers of an entry that has gone are forgotten,
// and those of one whose MTU has changed are reconnected.
func (d *Device) SetGIDs(now roce.Time, entries []GIDEntry) {
	d.Control(now) // chores may name an entry that is about to go
	old := d.gids
	d.gids = make(map[roce.GIDIndex]*GIDEntry, len(entries))
	var table []*GIDEntry
	for _, e := range entries {
		if len(e.Ports) == 0 || e.pathMTU() == 0 {
			continue
		}
		if was := old[e.Index]; was != nil && was.equal(&e) {
			d.gids[e.Index] = was
		} else {
			d.gids[e.Index] = &e
		}
		table = append(table, d.gids[e.Index])
	}
	slices.SortStableFunc(table, func(a, b *GIDEntry) int { return cmp.Compare(a.rank(), b.rank()) })
	for _, l := range d.links {
		own := slices.DeleteFunc(slices.Clone(table), func(e *GIDEntry) bool { return !slices.Contains(e.Links, l.index) })
		if !slices.Equal(own, l.gids) {
			l.setGIDs(now, own)
		}
	}
	d.Control(now)
}

func (e *GIDEntry) gid() roce.GID { return roce.GIDOf(e.Address.Addr()) }

func (e *GIDEntry) pathMTU() roce.PathMTU { return roce.PathMTUFor(e.MTU) }

func (e *GIDEntry) sameSockets(o *GIDEntry) bool {
	return e.Index == o.Index && e.gid() == o.gid() && e.Device == o.Device && slices.Equal(e.Ports, o.Ports)
}

func (e *GIDEntry) equal(o *GIDEntry) bool {
	return e.sameSockets(o) && e.Address == o.Address && e.VLAN == o.VLAN && e.MTU == o.MTU && slices.Equal(e.Links, o.Links)
}

// rank orders a link's GIDs by preference, the same way on every host.
func (e *GIDEntry) rank() int {
	switch a := e.Address.Addr(); {
	case a.IsLinkLocalUnicast():
		return 2
	case a.Is6():
		return 1
	}
	return 0
}

func (d *Device) path(from *GIDEntry, lane int, to roce.GID) roce.Path {
	return roce.Path{Index: from.Index, Src: from.gid(), Dst: to, SrcPort: from.Ports[lane%len(from.Ports)], DstPort: d.config.Port}
}

func (l *link) setGIDs(now roce.Time, gids []*GIDEntry) {
	l.gids = gids
	l.removePeers(now, errUnderlayGone, func(p *peer) bool { return !slices.ContainsFunc(gids, p.gid.sameSockets) })
	for _, p := range l.peerList {
		p.changePath(now, errUnderlayMTU, func() { p.gid = l.device.gids[p.key.Index] })
	}
	if !l.linkLocal.IsValid() && len(gids) > 0 {
		// The GID is the one thing that two hosts from a cloned image do not share.
		id := sha256.Sum256(frame.LinkAddr{QPN: l.ud.QPN, GID: gids[0].gid()}.Append(nil))
		a := [16]byte{0xfe, 0x80}
		copy(a[8:], id[:])
		l.linkLocal = netip.PrefixFrom(netip.AddrFrom16(a), 64)
	}
	l.reviewPeers(now)
	l.introduce(now)
}

// LinkLocal returns the IPv6 link-local address for a link's interface. It
// follows from the link's first GID, and is unknown until there has been one.
func (d *Device) LinkLocal(link int) (netip.Prefix, bool) {
	p := d.links[link].linkLocal
	return p, p.IsValid()
}

// gidToward chooses the GID from which to reach an underlay address, on the
// given device or, if that is empty, on any. It returns nil if there is none.
func (l *link) gidToward(to netip.Addr, device string) *GIDEntry {
	var routed *GIDEntry
	for _, e := range l.gids {
		a := e.Address.Addr()
		switch {
		case device != "" && e.Device != device:
		case e.Address.Contains(to):
			return e
		case routed == nil && a.Is4() == to.Is4() && a.IsLinkLocalUnicast() == to.IsLinkLocalUnicast():
			routed = e
		}
	}
	return routed
}

// accept is the consumer's filter on a UD completion. It returns whom the
// datagram is from, or else why this link must not take it.
func (l *link) accept(c *roce.Completion) (from cm.Peer, refusal DropReason, ok bool) {
	src, dst := c.GRH.Addresses()
	e := l.device.gids[c.Index]
	if e != nil && dst.Addr().IsMulticast() {
		// A group is heard by a device rather than an address.
		e = l.gidToward(src.Addr(), e.Device)
	}
	if !slices.Contains(l.gids, e) {
		return from, dropWrongPath, false
	}
	return cm.Peer{Index: e.Index, Local: e.gid(), Remote: src}, dropNotAllowed, l.admits(e, src)
}

// admits reports whether a source is let in by the given GID.
func (l *link) admits(e *GIDEntry, src roce.GID) bool {
	a := src.Addr()
	switch {
	case l.isLocal(src):
		return false
	case l.listed[src], l.config.Discover && e.Address.Contains(a):
		return true
	}
	return slices.ContainsFunc(l.config.Allow, func(p netip.Prefix) bool { return p.Contains(a) })
}

func (l *link) isLocal(g roce.GID) bool {
	return slices.ContainsFunc(l.gids, func(e *GIDEntry) bool { return e.gid() == g })
}
