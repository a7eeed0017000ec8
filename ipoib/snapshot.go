package ipoib

import (
	"cmp"
	"net/netip"
	"slices"

	"ipoibd/cm"
	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// Status returns a snapshot that shares nothing with d.
func (d *Device) Status(now roce.Time) Status {
	s := Status{GIDs: []GIDStatus{}, Workers: len(d.workers), BufferBytes: d.pool.InUse()}
	for _, w := range d.workers {
		s.BufferBytes += w.pool.InUse() - cap(w.buffer.Data)
	}
	for _, e := range d.gids {
		s.GIDs = append(s.GIDs, GIDStatus{
			Index: e.Index, Address: e.Address.Addr(), Device: e.Device, VLAN: e.VLAN, LinkMTU: e.MTU, PathMTU: e.pathMTU(),
		})
	}
	slices.SortFunc(s.GIDs, func(a, b GIDStatus) int { return cmp.Compare(a.Index, b.Index) })
	for _, l := range d.links {
		s.Interfaces = append(s.Interfaces, l.status(now))
	}
	return s
}

func modeOf(connected bool) Mode {
	if connected {
		return ModeConnected
	}
	return ModeDatagram
}

func (l *link) status(now roce.Time) InterfaceStatus {
	s := InterfaceStatus{
		Name: l.config.Name, LinkAddr: l.addr(roce.GID{}).String(), MTU: l.mtu, Mode: modeOf(!l.config.Datagram),
		State: StateInit, PKey: l.ud.PKey, QKey: l.ud.QKey, QPN: l.ud.QPN,
		GIDs: []roce.GIDIndex{}, Addresses: []netip.Prefix{}, Duplicates: []AddressStatus{}, Neighbors: []AddressStatus{},
		Peers: l.peerStatuses(now), Counters: l.counters(),
	}
	if len(l.gids) > 0 {
		s.State, s.LinkAddr = StateActive, l.addr(l.gids[0].gid()).String()
	}
	if !l.up {
		s.State = StateDown
	}
	for _, e := range l.gids {
		s.GIDs = append(s.GIDs, e.Index)
	}
	for _, a := range l.addresses.list {
		s.Addresses = append(s.Addresses, a.prefix)
		if a.contested() {
			s.Duplicates = append(s.Duplicates, addressStatus(a.prefix.Addr(), a.claimant))
		}
	}
	for _, n := range l.neighbors.byIP {
		entry := AddressStatus{Address: n.ip}
		if n.peer != nil {
			entry = addressStatus(n.ip, n.peer.addr())
		}
		s.Neighbors = append(s.Neighbors, entry)
	}
	slices.SortFunc(s.Neighbors, func(a, b AddressStatus) int { return a.Address.Compare(b.Address) })
	return s
}

func addressStatus(ip netip.Addr, owner frame.LinkAddr) AddressStatus {
	return AddressStatus{Address: ip, Peer: owner.GID.Addr(), LinkAddr: owner.String()}
}

func (l *link) peerStatuses(now roce.Time) []PeerStatus {
	peers, shown := []PeerStatus{}, make(map[roce.GID]bool)
	for _, p := range l.peerList {
		peers, shown[p.key.Remote] = append(peers, p.status(now)), true
	}
	for g := range l.listed {
		if !shown[g] && !l.isLocal(g) {
			peers = append(peers, PeerStatus{
				Address: g.Addr(), Listed: true, Mode: modeOf(!l.config.Datagram),
				LastError: "no underlay address of its family", Connections: []ConnectionStatus{},
			})
		}
	}
	slices.SortStableFunc(peers, func(a, b PeerStatus) int { return a.Address.Compare(b.Address) })
	return peers
}

func (p *peer) status(now roce.Time) PeerStatus {
	l := p.link
	engine, silence := l.cm.Status(p.key), now.Sub(p.lastHeard())
	s := PeerStatus{
		Address: p.key.Remote.Addr(), Local: p.key.Local.Addr(), Listed: l.listed[p.key.Remote],
		Up: p.everHeard && silence < silenceLimit, Mode: ModeConnected, MTU: l.mtu, PathMTU: p.pathMTU(),
		CrossingsWon: engine.CrossingsWon, CrossingsLost: engine.CrossingsLost, LastError: engine.LastError,
		Connections: []ConnectionStatus{},
	}
	if p.everHeard {
		s.SilentSeconds = new(silence.Seconds())
	}
	if p.qpn != 0 {
		s.LinkAddr = p.addr().String()
		if !p.offersRC && !l.config.Datagram {
			s.LastError = errNoRCFlag.Error()
		}
	}
	switch c := p.slots[0].target; {
	case c != nil:
		s.MTU, s.PathMTU = c.mtu(), c.PathMTU
	case l.config.Datagram, p.refused, p.qpn != 0 && !p.offersRC:
		s.Mode, s.MTU = ModeDatagram, min(l.mtu, p.datagramMTU())
	case p.told.MTU != 0:
		s.MTU = min(l.mtu, int(p.told.MTU))
	}
	for _, c := range engine.Connections {
		s.Connections = append(s.Connections, p.connStatus(&c))
	}
	return s
}

func (p *peer) connStatus(c *cm.ConnStatus) ConnectionStatus {
	s := ConnectionStatus{
		State: string(c.State), Lane: c.Lane, LocalQPN: c.LocalQPN, RemoteQPN: c.RemoteQPN,
		MTU: max(c.MTU-frame.HeaderLen, 0), PathMTU: c.PathMTU, Selective: c.Extended, ReceiveOnly: c.ReceiveOnly,
	}
	if open := p.link.device.conns[c.LocalQPN]; open != nil {
		qp := open.qp.Status()
		s.SourcePort = open.path.SrcPort
		s.RTTSeconds, s.Rate, s.WindowBytes, s.QueuedBytes = qp.RTT.Seconds(), qp.Rate, qp.Window, qp.Queued
	}
	return s
}
