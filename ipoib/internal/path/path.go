package path

import (
	"time"

	"ipoibd/internal/sched/overload"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/roce"
)

// Path is one way to another host. It is not safe for concurrent use.
type Path struct {
	key       roce.GIDPair
	local     *gid.Entry
	remoteMTU roce.PathMTU // that of the peer's link, or 0 until it has stated it

	census     *Census
	jitter     uint8
	inUseUntil roce.Time

	// keepaliveSent is when the latest probe of timedProbeSize was sent, or 0 once it is answered.
	keepaliveSent roce.Time
	// retryWait is how long the latest keepalive waits for its reply.
	retryWait time.Duration

	liveness     liveness
	reachability reachability
	mtu          mtuSearch
	trains       trainTest
	ports        sourcePorts
	out          output
}

// New returns a path that is down. It assumes that the caller sends the first probe,
// and keeps the census up to date. All paths of a link share the census and the detector.
func New(now roce.Time, local *gid.Entry, remote roce.GID, census *Census, detector *overload.Detector) *Path {
	p := &Path{
		key:       roce.GIDPair{Index: local.Index, Local: local.GID(), Remote: remote},
		local:     local,
		census:    census,
		retryWait: retryInterval,
		out:       output{overload: detector, peer: remote},
		liveness:  liveness{probed: now, heard: now, interval: KeepaliveInterval},
	}
	p.jitter = jitterOf(p.key)
	p.mtu.out = &p.out
	p.trains.out = &p.out
	p.ports.out = &p.out
	return p
}

// Key names the path.
func (p *Path) Key() roce.GIDPair { return p.key }

// Local returns the entry that the path leaves by.
func (p *Path) Local() *gid.Entry { return p.local }

// Direct reports whether the peer is on the local address's subnet.
func (p *Path) Direct() bool { return p.local.Address.Contains(p.key.Remote.Addr()) }

// State says whether packets come from the peer.
func (p *Path) State() State { return p.liveness.state }

// Heard returns when the peer was last heard. If it never was, that is when the path was made.
func (p *Path) Heard() (at roce.Time, ever bool) { return p.liveness.heard, p.liveness.everHeard }

// Hear records that a packet came from the peer at the given time.
func (p *Path) Hear(at roce.Time) {
	if !p.liveness.isNewer(at) {
		return
	}
	p.liveness.heard = at
	p.liveness.everHeard = true
	if p.State() != Live {
		p.reachability.resume(at)
		p.setState(Live)
	}
	p.liveness.interval = p.nextInterval(at)
}

// Interval returns how long the path may now be silent before it is probed.
func (p *Path) Interval() time.Duration { return p.liveness.interval }

// UpUntil returns when the path goes down unless it is heard, or 0 if it is down.
func (p *Path) UpUntil() roce.Time {
	if p.State() == Down {
		return 0
	}
	return p.liveness.downAt()
}

func (p *Path) setState(state State) {
	was := p.liveness.state
	if state == was {
		return
	}
	p.liveness.state = state
	p.out.events.Push(Event{Kind: StateChanged, Was: was})
	if was == Live {
		p.out.overload.Forget(p.key.Remote) // the peer is not just slow, and its return must be noticed soon
	}
}

// ConfirmReachable records that the peer has just shown that it receives our packets.
func (p *Path) ConfirmReachable(now roce.Time) {
	interval := p.intervalAmong(now, p.census.UpHosts)
	p.reachability.confirm(now, interval)
	if p.State() == Live {
		p.liveness.interval = max(p.liveness.interval, interval)
	}
}

// ProbeSoon has the peer probed even if it has answered recently, at most once a second.
func (p *Path) ProbeSoon(now roce.Time) { p.reachability.probeSoon(now, p.retryWait) }

// ReachableUntil returns when the latest evidence that both directions work expires.
func (p *Path) ReachableUntil() roce.Time { return p.reachability.expires }

// SetRTT gives the round-trip time, which lengthens the wait for replies.
func (p *Path) SetRTT(rtt time.Duration) { p.out.rtt = rtt }

// Advance runs the timers that are due.
func (p *Path) Advance(now roce.Time) {
	p.setState(p.liveness.stateAt(now))
	if p.State() == Down {
		p.liveness.interval = p.nextInterval(now)
	}
	p.advanceKeepalive(now)
	if now >= p.ports.deadline() {
		p.ports.expireCheck(now)
	}
	if now >= p.trains.deadline() {
		p.trains.expire(now, p.State() == Live, p.SearchingMTU())
	}
	if now >= p.mtuDeadline() {
		p.mtu.expire(now, p.MTU())
	}
}

// advanceKeepalive sends one probe for both liveness and reachability, if either needs one.
func (p *Path) advanceKeepalive(now roce.Time) {
	silent := now >= p.liveness.nextProbe(p.retryWait)
	if !silent && now < p.reachabilityDeadline() {
		return
	}
	retry := p.State() == Live && p.reachability.unanswered()
	overloadWait := p.out.overloadWait(now)
	p.retryWait = max(retryInterval, overloadWait)
	p.reachability.probed = now
	if silent {
		retry = retry || p.State() != Down && p.liveness.unanswered()
		p.liveness.probed = now
	}
	if p.SearchingMTU() {
		return // the search is sending probes of its own
	}

	// If the last probe may have been lost, this one leaves by another source port.
	if p.State() != Live {
		p.ports.rotations[gid.Silent]++
	} else if retry {
		p.ports.rotations[gid.Control]++
		p.ports.rotateDatagrams()
	}
	switch {
	case retry && p.State() == Live && overloadWait > 0:
		p.out.send(Probe{Kind: OverloadRetry})
	case retry:
		p.out.send(Probe{Kind: KeepaliveRetry})
	case p.State() == Live:
		p.keepaliveSent = now
		p.out.send(Probe{Kind: Keepalive, Size: timedProbeSize})
	default:
		p.out.send(Probe{Kind: Keepalive})
	}
}

// Deadline returns when Advance is next due.
func (p *Path) Deadline() roce.Time {
	return min(p.liveness.deadline(p.retryWait), p.reachabilityDeadline(), p.mtuDeadline(), p.ports.deadline(), p.trains.deadline())
}

func (p *Path) reachabilityDeadline() roce.Time {
	if p.State() != Live {
		return roce.Never // liveness probes such a path anyway
	}
	return p.reachability.nextProbe(p.retryWait)
}

// NextEvent returns the oldest event that has not been returned yet.
func (p *Path) NextEvent() (Event, bool) { return p.out.events.Pop() }

// HasEvent reports whether NextEvent has an event to return.
func (p *Path) HasEvent() bool { return p.out.events.Len() > 0 }
