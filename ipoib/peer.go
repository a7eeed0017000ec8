package ipoib

import (
	"errors"
	"net/netip"
	"slices"

	"ipoibd/cm"
	"ipoibd/internal/frame"
	"ipoibd/roce"
)

const (
	maxPeers    = 4096
	maxOverlays = 4
)

// Why this package ends a connection.
var (
	errIdle          = errors.New("idle for 10 minutes")
	errSilent        = errors.New("peer is silent")
	errRestarted     = errors.New("peer restarted")
	errNotAllowed    = errors.New("peer is no longer allowed")
	errUnderlayGone  = errors.New("underlay address has gone")
	errUnderlayMTU   = errors.New("underlay MTU changed")
	errPeerMTU       = errors.New("peer's underlay MTU changed")
	errBlackHole     = errors.New("small packets pass, but the path drops large ones")
	errPathGrew      = errors.New("the path carries larger packets again")
	errInterfaceMTU  = errors.New("interface MTU changed")
	errInterfaceDown = errors.New("interface is down")
	errNoRCFlag      = errors.New("peer's link address offers no connected mode")
)

// peer is another host, as seen from one of our GIDs.
type peer struct {
	link *link
	key  cm.Peer
	gid  *GIDEntry

	// What it has told of itself. The QPN is 0 until then.
	qpn       roce.QPN
	linux     bool // as its last connection showed
	offersRC  bool
	told      frame.Greeting
	overlays  []netip.Addr // the last that it used, newest first, to ask it about
	neighbors int

	liveness
	path pathState

	conns   []*conn // oldest first
	slots   []slot
	held    holdQueue
	refused bool // it rejects our connections, so datagrams serve
	refusal pendingRefusal
	doubted roce.Time // when a connection last failed
	giveUp  roce.Time // when to stop dialling for want of traffic, or 0
	removed bool

	handover   *conn // what held packets wait for, if not a new connection
	nextDisown roce.Time
}

// peerFor finds or adds the peer with an admitted key. It returns nil if the
// table is full of peers that are alive.
func (l *link) peerFor(now roce.Time, key cm.Peer) *peer {
	if p := l.peers[key]; p != nil {
		return p
	}
	if len(l.peerList) >= maxPeers && !l.listed[key.Remote] {
		return nil
	}
	p := &peer{link: l, key: key, gid: l.device.gids[key.Index], slots: make([]slot, l.device.config.Connections)}
	p.asked = now
	l.peers[key], l.peerList = p, append(l.peerList, p)
	l.audience.stale = true
	l.wakeAbout(now.Add(askInterval))
	return p
}

// reviewPeers follows a change in who is let in, or in the link's GIDs.
func (l *link) reviewPeers(now roce.Time) {
	l.audience.stale = true
	l.removePeers(now, errNotAllowed, func(p *peer) bool { return !l.admits(p.gid, p.key.Remote) })
	l.removePeers(now, errSilent, func(p *peer) bool { return l.listed[p.key.Remote] && !p.up && !p.permanent() })
	for _, a := range l.config.Peers {
		remote := roce.GIDOf(a)
		e := l.gidToward(remote.Addr(), "")
		if e == nil || l.isLocal(remote) {
			continue
		}
		if key := (cm.Peer{Index: e.Index, Local: e.gid(), Remote: remote}); l.peers[key] == nil {
			l.peerFor(now, key)
			l.introduce(now)
		}
	}
}

// permanent reports whether p stays however long it is silent: it is a listed
// host, as seen from the GID that is nearest to it.
func (p *peer) permanent() bool {
	return p.link.listed[p.key.Remote] && p.link.gidToward(p.key.Remote.Addr(), "") == p.gid
}

func (l *link) removePeers(now roce.Time, cause error, unwanted func(*peer) bool) {
	var gone []*peer
	for _, p := range l.peerList {
		if unwanted(p) {
			p.removed, gone = true, append(gone, p)
			l.cm.Disconnect(now, p.key, cause)
			l.cm.Forget(now, p.key)
		}
	}
	if len(gone) == 0 {
		return
	}
	l.serveCM(now)
	for _, p := range gone {
		p.dropHeld()
		delete(l.peers, p.key)
	}
	l.peerList = slices.DeleteFunc(l.peerList, func(p *peer) bool { return p.removed })
	l.audience.stale = true
	for _, n := range l.neighbors.byIP {
		if n.peer != nil && n.peer.removed {
			l.neighbors.remove(n)
		}
	}
}

// addr returns the peer's link-layer address, and self ours toward it.
func (p *peer) addr() frame.LinkAddr {
	return frame.LinkAddr{RC: p.offersRC, QPN: p.qpn, GID: p.key.Remote}
}

func (p *peer) self() frame.LinkAddr { return p.link.addr(p.key.Local) }

// identify takes the link address that p gives as its own, and reports whether
// to believe the packet. A changed address means a different stack.
func (p *peer) identify(now roce.Time, a frame.LinkAddr) bool {
	if a.GID != p.key.Remote || !isUnicastQPN(a.QPN) {
		p.link.drop(dropSpoofed)
		return false
	}
	if a == p.addr() {
		return true
	}
	known := p.qpn != 0
	p.qpn, p.offersRC = a.QPN, a.RC
	if known {
		p.linux, p.refused, p.refusal, p.told = false, false, pendingRefusal{}, frame.Greeting{}
		p.link.audience.stale = true
		p.link.cm.Disconnect(now, p.key, errRestarted)
		p.link.cm.Forget(now, p.key)
		p.link.serveCM(now)
		p.flush(now)
	}
	return true
}

// identifyBy takes what a connection, just established, shows of p.
func (p *peer) identifyBy(c *conn) {
	p.linux = c.Linux
	if isUnicastQPN(c.PeerQPN) && c.PeerQPN != p.qpn {
		p.qpn, p.offersRC = c.PeerQPN, true
	}
	if !c.Extended && p.greets() { // another stack has taken an ipoibd's place
		p.told, p.link.audience.stale = frame.Greeting{}, true
	}
}

// noteOverlay notes an address that p has used. A few are kept, since it may give one up.
func (p *peer) noteOverlay(ip netip.Addr) {
	others := slices.DeleteFunc(p.overlays, func(a netip.Addr) bool { return a == ip })
	p.overlays = slices.Insert(others[:min(len(others), maxOverlays-1)], 0, ip)
}

// wantsConnection reports whether packets for p should travel by RC.
func (p *peer) wantsConnection() bool { return p.offersRC && !p.link.config.Datagram }
