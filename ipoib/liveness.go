package ipoib

import (
	"net/netip"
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
	if p.idle(now) {
		l.cm.Disconnect(now, p.key, errIdle)
	}
	if now.Sub(max(heard, p.asked)) >= askInterval && !p.path.probing() {
		p.asked = now
		p.ask(now, 0)
	}
	l.wakeAbout(max(heard, p.asked, now.Add(time.Millisecond-askInterval)).Add(askInterval))
	if p.up {
		l.wakeAbout(heard.Add(silenceLimit))
	}
}

func (p *peer) idle(now roce.Time) bool {
	for _, c := range p.conns {
		if now.Sub(c.used) < idleLimit {
			return false
		}
	}
	return len(p.conns) > 0
}

// ask sends p a question of at least size bytes that it will answer. Inverse
// ARP needs no address and tells the most, but Linux does not speak it.
func (p *peer) ask(now roce.Time, size roce.PathMTU) {
	l := p.link
	if !p.greets() && p.overlay.IsValid() {
		if p.solicit(p.overlay, size); p.up {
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
