package ipoib

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

const (
	askInterval  = 5 * time.Second
	silenceLimit = 15 * time.Second
	idleLimit    = 10 * time.Minute
	// forgetAfter is how long a silent peer stays in view, unless it is listed.
	forgetAfter = 10 * time.Minute
)

// liveness says whether a peer is there.
type liveness struct {
	up, everHeard bool
	heard, asked  roce.Time
}

// hear notes a datagram from p. The workers note RC packets in their connection.
func (p *peer) hear(now roce.Time) {
	p.heard, p.everHeard = now, true
	if !p.up {
		p.up, p.link.audience.stale = true, true
		p.report(Event{Kind: PeerUp})
	}
}

func (p *peer) lastHeard() roce.Time {
	heard := p.heard
	for _, c := range p.conns {
		heard = max(heard, c.heard)
	}
	return heard
}

func (l *link) advancePeers(now roce.Time) {
	for _, p := range l.peerList {
		p.advanceLiveness(now)
		p.advancePath(now)
		p.advanceRefusal(now)
		p.advanceHandover(now)
		p.advanceHold(now)
	}
	patience := forgetAfter
	if len(l.peerList) >= maxPeers {
		patience = silenceLimit
	}
	l.removePeers(now, errSilent, func(p *peer) bool { return now.Sub(p.lastHeard()) >= patience && !p.permanent() })
}

func (p *peer) advanceLiveness(now roce.Time) {
	l, heard := p.link, p.lastHeard()
	if p.up && now.Sub(heard) >= silenceLimit {
		p.up, p.doubted, l.audience.stale = false, now, true
		p.report(Event{Kind: PeerDown})
		l.cm.Disconnect(now, p.key, errSilent)
	}
	p.closeIdle(now)
	if now.Sub(max(heard, p.asked)) >= askInterval && !p.path.probing() {
		if p.asked > heard && p.up && !p.greets() {
			p.askEveryWay(now)
		} else {
			p.ask(now, 0)
		}
		p.asked = now
	}
	l.wakeAbout(max(heard, p.asked, now.Add(time.Millisecond-askInterval)).Add(askInterval))
	if p.up {
		l.wakeAbout(heard.Add(silenceLimit))
	}
}

// closeIdle ends what has had no traffic for idleLimit. Lanes close together,
// since one alone would be refilled.
func (p *peer) closeIdle(now roce.Time) {
	busy := func(c *conn) bool { return now.Sub(c.used) < idleLimit }
	if slices.ContainsFunc(p.conns, busy) {
		for _, c := range p.conns {
			if !busy(c) && !c.Extended && c != p.slots[0].target {
				p.link.cm.Fail(now, c.LocalQPN, errIdle)
			}
		}
	} else if now >= p.giveUp && (len(p.conns) > 0 || p.giveUp != 0) {
		p.giveUp = 0
		p.link.cm.Disconnect(now, p.key, errIdle)
	}
}

// ask sends p a question of at least size bytes that it will answer. Inverse
// ARP needs no address and tells the most, but Linux does not speak it.
func (p *peer) ask(now roce.Time, size roce.PathMTU) {
	l := p.link
	if !p.greets() && len(p.overlays) > 0 {
		if p.solicit(p.overlays[0], size); p.up {
			return
		}
	}
	switch {
	case p.up && p.qpn != 0:
		p.signal(padded(l.inquiry(p.self(), p.greeting()), size))
	case l.listed[p.key.Remote] && l.reachesByGroup(p):
		// Its QPN is unknown or may have changed, and rxe takes the multicast QPN only at a group.
		if l.hello.left == 0 {
			l.hello = repeater{left: 1, next: now}
			l.wakeAbout(now + 1)
		}
	default:
		p.signalAt(roce.MulticastQPN, l.inquiry(p.self(), p.greeting()))
	}
}

// askEveryWay is for when much hangs on the answer. The address that ask uses may
// have moved, or another stack may have taken an ipoibd's place.
func (p *peer) askEveryWay(now roce.Time) {
	if p.greets() || len(p.overlays) == 0 {
		p.ask(now, 0)
	}
	for _, ip := range p.overlays {
		p.solicit(ip, 0)
	}
}

func (l *link) inquiry(self frame.LinkAddr, g frame.Greeting) []byte {
	return arpFrame(frame.ARP{
		Op: frame.InARPRequest, SenderLink: self, SenderIP: l.addresses.sourceFor(netip.IPv4Unspecified()), Greeting: g,
	})
}

// greetAll asks every host at once. That is how they find each other.
func (l *link) greetAll() {
	for _, g := range l.listeners().groups {
		l.signal(g.datagram(l.ud), l.inquiry(l.addr(g.from.gid()), l.greeting(g.from)))
	}
}

func (l *link) greeting(from *GIDEntry) frame.Greeting {
	return frame.Greeting{Instance: l.device.instance, PathMTU: from.pathMTU(), MTU: uint16(l.mtu)}
}

func (p *peer) greeting() frame.Greeting { return p.link.greeting(p.gid) }

// greets reports whether p is an ipoibd.
func (p *peer) greets() bool { return p.told != frame.Greeting{} }

// greeted takes what p tells of itself. A connection with another instance is
// dead, and closing it now saves waiting for its retries to run out.
func (p *peer) greeted(now roce.Time, g frame.Greeting) {
	if g == (frame.Greeting{}) {
		return
	}
	for _, c := range p.conns {
		if c.Extended && c.Instance != g.Instance {
			p.link.cm.Fail(now, c.LocalQPN, errRestarted)
		}
	}
	p.link.serveCM(now)
	if g != p.told {
		p.changePath(now, errPeerMTU, func() { p.told = g })
	}
}
