package ipoib

import (
	"slices"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/roce"
)

// A hop that drops large frames tells nobody. When there is reason to suspect
// one, the peer is asked a question padded to the path MTU:
//
//	step   question  answered            unanswered
//	large  padded    that size is right  small
//	small  plain     a strike; large     stop: the peer is silent, whatever the size
//	rise   padded    that size is right  stop
//
// Enough strikes halve the size. A lowered MTU is tried upward now and then.
type probeStep uint8

const (
	probeIdle probeStep = iota
	probeLarge
	probeSmall
	probeRise
)

const (
	probeWait    = 120 * time.Millisecond
	probeStrikes = 4
	riseInterval = 30 * time.Second

	// A connection that makes no progress for stallLimit is reason to suspect.
	stallLimit = 250 * time.Millisecond
	// So is any datagram too large for ordinary Ethernet, since nothing
	// acknowledges it; but that only once in surveyInterval.
	ethernetPathMTU = 1024
	surveyInterval  = 30 * time.Second
)

type pathState struct {
	ceiling roce.PathMTU // what probing has found, or 0

	step     probeStep
	from     roce.PathMTU // the size under suspicion
	size     roce.PathMTU // the size being tried
	strikes  int
	deadline roce.Time // of the step, or of the next rise

	nextSurvey roce.Time
}

func (s *pathState) probing() bool { return s.step != probeIdle }

// linkPathMTU is the most that the links at both ends allow.
func (p *peer) linkPathMTU() roce.PathMTU {
	if p.told.PathMTU != 0 {
		return min(p.gid.pathMTU(), p.told.PathMTU)
	}
	return p.gid.pathMTU()
}

func (p *peer) pathMTU() roce.PathMTU {
	if p.path.ceiling != 0 {
		return min(p.linkPathMTU(), p.path.ceiling)
	}
	return p.linkPathMTU()
}

// acceptablePathMTU is the most that p's REQ may ask for. Linux cannot step down,
// so holding it to what probing has found would stop its small packets too.
func (p *peer) acceptablePathMTU() roce.PathMTU {
	if p.linux {
		return p.linkPathMTU()
	}
	return p.pathMTU()
}

// datagramMTU is the largest IP packet that p takes by UD.
func (p *peer) datagramMTU() int {
	mtu := int(p.pathMTU()) - frame.HeaderLen
	if p.told.MTU >= minMTU {
		mtu = min(mtu, int(p.told.MTU))
	}
	return mtu
}

// changePath makes a change that may affect the path MTU. That is fixed for a
// connection's life, so it changes by reconnecting.
func (p *peer) changePath(now roce.Time, cause error, change func()) {
	before := p.pathMTU()
	change()
	p.link.audience.stale = true
	after := p.pathMTU()
	if after == before {
		return
	}
	p.report(Event{Kind: PathMTUChanged, PathMTU: after, Cause: cause})
	if len(p.conns) == 0 || slices.ContainsFunc(p.conns, func(c *conn) bool { return c.PathMTU != after }) {
		p.reconnect(now, cause)
	}
}

// suspectPath starts to check that packets of this size get through.
func (p *peer) suspectPath(now roce.Time, size roce.PathMTU) {
	if s := &p.path; !s.probing() && size > roce.MinPathMTU && p.up {
		s.from, s.size, s.strikes = size, size, 0
		p.probe(now, probeLarge)
	}
}

// survey checks the path now and then while it carries large datagrams.
func (p *peer) survey(now roce.Time) {
	if now >= p.path.nextSurvey {
		p.path.nextSurvey = now.Add(surveyInterval)
		p.suspectPath(now, p.pathMTU())
	}
}

func (p *peer) probe(now roce.Time, step probeStep) {
	s := &p.path
	s.step, s.deadline = step, now.Add(probeWait)
	if len(p.conns) > 0 {
		s.deadline = s.deadline.Add(2 * p.conns[0].qp.Status().RTT)
	}
	p.link.wake(s.deadline)
	if step == probeSmall {
		p.ask(now, 0)
	} else {
		p.ask(now, s.size)
	}
}

func (p *peer) stopProbing(now roce.Time) {
	p.path.step, p.path.deadline = probeIdle, now.Add(riseInterval)
}

// answered takes p's reply to a question of the given size. Only an ipoibd
// tells that; any reply of another stack must be taken for the one awaited.
func (p *peer) answered(now roce.Time, size int) {
	p.confirmRefusal(now)
	s := &p.path
	if p.greets() && s.step != probeSmall && size < int(s.size) {
		return
	}
	switch s.step {
	case probeIdle:
	case probeLarge:
		if p.stopProbing(now); s.size < s.from {
			p.changePath(now, errBlackHole, func() { s.ceiling = s.size })
			// The ceiling may be no news: a lane refilled after a Linux peer's
			// message is dialled with the larger acceptablePathMTU.
			if c := p.slots[0].target; c != nil && c.PathMTU > s.size {
				p.reconnect(now, errBlackHole)
			}
		}
	case probeSmall:
		if s.strikes++; s.strikes == probeStrikes {
			s.size, s.strikes = s.size/2, 0
		}
		if s.size < roce.MinPathMTU {
			p.stopProbing(now)
		} else {
			p.probe(now, probeLarge)
		}
	case probeRise:
		p.stopProbing(now)
		s.deadline = now.Add(time.Second) // there may be more to gain
		p.link.wake(s.deadline)
		p.changePath(now, errPathGrew, func() { s.ceiling = s.size })
	}
}

func (p *peer) advancePath(now roce.Time) {
	s := &p.path
	switch {
	case !s.probing() && (p.pathMTU() == p.linkPathMTU() || !p.up):
	case now < s.deadline:
		p.link.wake(s.deadline)
	case s.step == probeIdle:
		s.size = 2 * p.pathMTU()
		p.probe(now, probeRise)
	case s.step == probeLarge:
		p.probe(now, probeSmall)
	default:
		p.stopProbing(now)
	}
}
