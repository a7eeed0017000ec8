package neigh

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/sched/timer"
	"ipoibd/internal/wire/frame"
	"ipoibd/roce"
)

// ownState is where one of this host's addresses stands in conflict detection
// (RFC 5227 for IPv4, and RFC 4862, section 5.4, for IPv6).
//
//	state      another host claims it  another host probes for it   otherwise
//	tentative  blocked                 the lower instance proceeds  held after 3 probes
//	blocked    stays                   stays                        tentative after 5 s
//	held       stays, and is reported  stays, and answers           stays
//
// A configured address starts as tentative. An address that someone else adds to
// the interface is held at once: a VRRP daemon has already decided who owns it.
type ownState uint8

const (
	tentative ownState = iota
	blocked
	held
)

const (
	// The RFCs take seconds to probe. These values fit the 2 s in which a restarted
	// host must be back.
	probeCount    = 3
	probeInterval = 100 * time.Millisecond
	// A peer that becomes reachable within maxProbeExtension of the first probe
	// gets a full set of probes too.
	maxProbeExtension = 500 * time.Millisecond
	// maxDeferral bounds the wait for another host that probes for the same address.
	// It is longer than that host's probing can last.
	maxDeferral = time.Second

	// A blocked address is probed for at its holder every holderProbeInterval. It is
	// tried again after holderTimeout without an answer, which outlasts a restart.
	holderProbeInterval = 500 * time.Millisecond
	holderTimeout       = 5 * time.Second

	// Nobody acknowledges an announcement, so it is sent a few times.
	announcementCount    = 3
	announcementInterval = 600 * time.Millisecond

	// A second claim to an address is checked every claimRecheck, and forgotten if
	// it has not been repeated for claimLifetime.
	claimRecheck  = 5 * time.Second
	claimLifetime = 3 * claimRecheck
)

// ownAddress is an address that is on the interface, or configured for it, or both.
type ownAddress struct {
	ip       netip.Addr
	state    ownState
	assigned bool // it is on the interface
	timer    timer.Timer[*ownAddress]

	probesLeft            int
	firstProbe, nextProbe roce.Time // firstProbe is 0 until one is sent

	announcementsLeft int
	nextAnnouncement  roce.Time

	// claimant is the other host that last said it has the address, if any. It stays
	// set while a blocked address is tentative again.
	claimant     HostID
	claimantAddr frame.LinkAddr
	claimed      roce.Time
	// quietUntil limits how often another host's probes are reported.
	quietUntil roce.Time
}

// usable reports whether the link may answer for the address and send from it.
func (a *ownAddress) usable() bool { return a.assigned && a.state == held }

func (a *ownAddress) startProbing(now roce.Time) {
	a.state = tentative
	a.probesLeft = probeCount
	a.firstProbe = 0
	a.nextProbe = now
}

// extendProbing grants a full set of further probes, unless probing has lasted for the limit.
func (a *ownAddress) extendProbing(now roce.Time, limit time.Duration) {
	if a.state == tentative && now.Sub(a.firstProbe) < limit {
		a.probesLeft = probeCount
	}
}

func (a *ownAddress) startAnnouncing(now roce.Time) {
	a.announcementsLeft = announcementCount
	a.nextAnnouncement = now
}

func (a *ownAddress) forgetClaimant() {
	a.claimant = 0
	a.claimantAddr = frame.LinkAddr{}
}

func (a *ownAddress) deadline() roce.Time {
	if a.state != held {
		return a.nextProbe
	}
	next := roce.Never
	if a.assigned && a.announcementsLeft > 0 {
		next = a.nextAnnouncement
	}
	if a.claimant != 0 {
		next = min(next, timer.About(a.nextProbe))
	}
	return next
}

// ownAddresses probes for this host's addresses, announces them and defends them.
type ownAddresses struct {
	events   *eventQueue
	instance uint32

	// linkLocal is derived from this host's GID, so no other host has it or has had it. It is
	// not announced when it is added.
	linkLocal netip.Addr

	prefixes []netip.Prefix // those on the interface
	listed   []netip.Addr   // see listed.go
	list     []*ownAddress
	byIP     map[netip.Addr]*ownAddress
	timers   timer.Heap[*ownAddress]
}

// set replaces the addresses. Those that remain keep their state.
func (o *ownAddresses) set(now roce.Time, assigned, configured []netip.Prefix) {
	isAssigned := addressSet(assigned)
	isConfigured := addressSet(configured)
	all := slices.Concat(configured, assigned)

	for _, a := range o.list {
		o.timers.Set(&a.timer, roce.Never)
	}
	previous := o.byIP
	o.prefixes = slices.Clone(assigned)
	o.list = nil
	o.byIP = make(map[netip.Addr]*ownAddress, len(all))
	for _, prefix := range all {
		ip := prefix.Addr()
		if o.byIP[ip] != nil {
			continue
		}
		a := previous[ip]
		if a == nil {
			a = &ownAddress{ip: ip}
			a.timer.Value = a
			a.startProbing(now)
		}
		if !isConfigured[ip] {
			a.state = held
		}
		if isAssigned[ip] && !a.assigned && ip != o.linkLocal {
			a.startAnnouncing(now)
		}
		a.assigned = isAssigned[ip]
		o.applyListed(a)
		o.list = append(o.list, a)
		o.byIP[ip] = a
		o.schedule(a)
	}
}

func addressSet(prefixes []netip.Prefix) map[netip.Addr]bool {
	set := make(map[netip.Addr]bool, len(prefixes))
	for _, prefix := range prefixes {
		set[prefix.Addr()] = true
	}
	return set
}

func (o *ownAddresses) schedule(a *ownAddress) { o.timers.Set(&a.timer, a.deadline()) }

func (o *ownAddresses) usable(ip netip.Addr) bool {
	a := o.byIP[ip]
	return a != nil && a.usable()
}

// sourceFor returns the address from which to send a request for target: one in
// its subnet, else any of its family, else the unspecified one.
func (o *ownAddresses) sourceFor(target netip.Addr) netip.Addr {
	source := netip.IPv6Unspecified()
	if target.Is4() {
		source = netip.IPv4Unspecified()
	}
	for _, prefix := range o.prefixes {
		ip := prefix.Addr()
		if ip.Is4() != target.Is4() || !o.usable(ip) {
			continue
		}
		if prefix.Contains(target) {
			return ip
		}
		if source.IsUnspecified() {
			source = ip
		}
	}
	return source
}

// receiveClaim handles another host's statement that it has ip. It reports whether
// this host holds ip, in which case it is no neighbour's address.
func (o *ownAddresses) receiveClaim(now roce.Time, ip netip.Addr, from *Sender) bool {
	a := o.byIP[ip]
	if a == nil {
		return false
	}
	if a.state == held {
		if a.claimant == 0 {
			o.events.Push(Event{Kind: Duplicate, IP: ip, Host: from.Host})
			a.nextProbe = now.Add(claimRecheck)
		}
	} else {
		if from.Instance == o.instance {
			// Another interface of this daemon answers ARP for any address of the machine.
			return true
		}
		if a.claimant == 0 {
			o.events.Push(Event{Kind: Blocked, IP: ip, Host: from.Host})
		}
		a.state = blocked
		a.nextProbe = now.Add(holderProbeInterval)
	}
	a.claimant = from.Host
	a.claimantAddr = from.Addr
	a.claimed = now
	o.schedule(a)
	return a.state == held
}

// receiveProbe handles another host's probe for ip. It reports whether this host
// holds ip, even if the address has yet to be put on the interface.
func (o *ownAddresses) receiveProbe(now roce.Time, ip netip.Addr, from *Sender) bool {
	a := o.byIP[ip]
	if a == nil {
		return false
	}
	switch a.state {
	case tentative:
		// Under the RFCs both hosts would give up. As in RFC 6762, section 8.2, one
		// waits instead, and is then blocked by the other. A host that has not sent
		// its instance number yet counts as 0, so it is always waited for.
		if from.Instance < o.instance {
			a.extendProbing(now, maxDeferral)
		}
	case blocked:
		if from.Addr.GID == a.claimantAddr.GID {
			a.claimed = now // the holder has restarted, and is about to take the address again
		}
	case held:
	}
	return a.state == held
}

// reportProbe reports that another host wants an address that this host holds.
func (o *ownAddresses) reportProbe(now roce.Time, ip netip.Addr, from *Sender) {
	a := o.byIP[ip]
	if now >= a.quietUntil && a.claimant == 0 {
		o.events.Push(Event{Kind: Defended, IP: ip, Host: from.Host})
	}
	a.quietUntil = now.Add(claimLifetime)
}

func (o *ownAddresses) expire(now roce.Time, a *ownAddress) {
	switch a.state {
	case tentative:
		o.expireTentative(now, a)
	case blocked:
		o.expireBlocked(now, a)
	case held:
		o.expireHeld(now, a)
	}
	o.schedule(a)
}

func (o *ownAddresses) expireTentative(now roce.Time, a *ownAddress) {
	if a.probesLeft == 0 {
		a.state = held
		a.forgetClaimant()
		a.startAnnouncing(now)
		return
	}
	if a.firstProbe == 0 {
		a.firstProbe = now
	}
	a.probesLeft--
	a.nextProbe = now.Add(probeInterval)
	o.events.Push(Event{Kind: SendProbe, IP: a.ip})
}

func (o *ownAddresses) expireBlocked(now roce.Time, a *ownAddress) {
	if now.Sub(a.claimed) >= holderTimeout {
		a.startProbing(now)
		return
	}
	a.nextProbe = now.Add(holderProbeInterval)
	o.events.Push(Event{Kind: SendProbe, IP: a.ip, Host: a.claimant})
}

func (o *ownAddresses) expireHeld(now roce.Time, a *ownAddress) {
	if a.assigned && a.announcementsLeft > 0 && now >= a.nextAnnouncement {
		if a.announcementsLeft == announcementCount {
			// The answer to this probe tells this host of a duplicate, as the
			// announcement tells the other.
			o.events.Push(Event{Kind: SendProbe, IP: a.ip})
		}
		o.events.Push(Event{Kind: SendAnnouncement, IP: a.ip})
		a.announcementsLeft--
		a.nextAnnouncement = now.Add(announcementInterval)
	}
	if now.Sub(a.claimed) >= claimLifetime {
		a.forgetClaimant()
	}
	if a.claimant != 0 && now >= a.nextProbe {
		a.nextProbe = now.Add(claimRecheck)
		o.events.Push(Event{Kind: SendProbe, IP: a.ip})
	}
}
