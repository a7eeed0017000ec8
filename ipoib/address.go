package ipoib

import (
	"net/netip"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

const (
	// A claim on one of our addresses is checked this often, and forgotten when
	// nobody has repeated it for three such periods.
	claimRecheck  = 5 * time.Second
	claimLifetime = 3 * claimRecheck
)

// address is one of the interface's own addresses.
type address struct {
	prefix   netip.Prefix
	announce repeater

	// claimant is another host that says it has this address, if any.
	claimant         frame.LinkAddr
	claimed, checked roce.Time
}

func (a *address) contested() bool { return a.claimant != frame.LinkAddr{} }

type addressTable struct {
	list []*address
	byIP map[netip.Addr]*address
}

func (l *link) setAddresses(now roce.Time, prefixes []netip.Prefix) {
	t := addressTable{byIP: make(map[netip.Addr]*address, len(prefixes))}
	for _, p := range prefixes {
		a := l.addresses.byIP[p.Addr()]
		if a == nil {
			a = new(address)
			a.announce.start(now)
			l.wake(now)
		}
		a.prefix = p
		t.list, t.byIP[p.Addr()] = append(t.list, a), a
	}
	l.addresses = t
}

// sourceFor returns the address from which to ask about target: one in its
// subnet, else any of its family, else the unspecified one.
func (t *addressTable) sourceFor(target netip.Addr) netip.Addr {
	source := netip.IPv6Unspecified()
	if target.Is4() {
		source = netip.IPv4Unspecified()
	}
	for _, a := range t.list {
		if a.prefix.Contains(target) {
			return a.prefix.Addr()
		}
		if source.IsUnspecified() && a.prefix.Addr().Is4() == target.Is4() {
			source = a.prefix.Addr()
		}
	}
	return source
}

func (l *link) advanceAddresses(now roce.Time) {
	for _, a := range l.addresses.list {
		ip := a.prefix.Addr()
		if first := a.announce.left == repeats; a.announce.fire(now, l) {
			if first {
				l.checkUnique(ip)
			}
			l.announce(ip)
		}
		if a.contested() && now.Sub(a.claimed) >= claimLifetime {
			a.claimant = frame.LinkAddr{}
		}
		if a.contested() {
			if now.Sub(a.checked) >= claimRecheck {
				a.checked = now
				l.checkUnique(ip)
			}
			l.wakeAbout(a.checked.Add(claimRecheck))
		}
	}
}

// announce tells every host that ip is here now.
func (l *link) announce(ip netip.Addr) {
	l.signalAll(func(self frame.LinkAddr) []byte {
		if ip.Is4() {
			return arpFrame(frame.ARP{Op: frame.ARPRequest, SenderLink: self, SenderIP: ip, TargetIP: ip})
		}
		return ndFrame(frame.ND{Advertisement: true, Override: true, Src: ip, Dst: frame.AllNodes, Target: ip, Link: self})
	})
}

// checkUnique asks who else has ip, in the way that changes nobody's cache
// (RFC 5227, section 2.1.1; RFC 4862, section 5.4).
func (l *link) checkUnique(ip netip.Addr) {
	l.signalAll(func(self frame.LinkAddr) []byte {
		if ip.Is4() {
			return arpFrame(frame.ARP{Op: frame.ARPRequest, SenderLink: self, TargetIP: ip})
		}
		return ndFrame(frame.ND{Src: netip.IPv6Unspecified(), Dst: frame.SolicitedNode(ip), Target: ip})
	})
}

// claim notes that p says it has ip, and reports whether that is an address of
// ours. We keep it all the same: which host is right is the operator's to say.
func (p *peer) claim(now roce.Time, ip netip.Addr) bool {
	a := p.link.addresses.byIP[ip]
	if a == nil {
		return false
	}
	if !a.contested() {
		p.report(Event{Kind: DuplicateAddress, Address: ip})
		a.checked = now
		p.link.wakeAbout(now.Add(claimRecheck))
	}
	a.claimant, a.claimed = p.addr(), now
	return true
}
