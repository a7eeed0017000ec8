package path

import (
	"time"

	"ipoibd/roce"
)

// A hop that drops large frames tells nobody. When there is reason to suspect
// one, the far end is asked a question padded to the path MTU:
//
//	step   question  answered            unanswered
//	large  padded    that size is right  small
//	small  plain     a strike; large     stop: it is silent, whatever the size
//	rise   padded    that size is right  stop
//
// Enough strikes halve the size. A lowered MTU is tried upward now and then.
type step uint8

const (
	idle step = iota
	large
	small
	rise
)

const (
	answerWait     = 120 * time.Millisecond // and two round trips
	strikesToHalve = 4
	riseInterval   = 30 * time.Second
	// nextRise follows a rise that worked, since there may be more to gain.
	nextRise       = time.Second
	surveyInterval = 30 * time.Second
	// quietFor spares a host that is merely slow from being asked at every stall.
	quietFor = time.Second
)

// search finds the largest packet that a path carries.
type search struct {
	ceiling roce.PathMTU // what it has found, or 0
	rtt     time.Duration

	step     step
	from     roce.PathMTU // the size under suspicion
	size     roce.PathMTU // the size being tried
	strikes  int
	deadline roce.Time // of the step, or of the next rise

	nextSurvey, quietUntil roce.Time
}

// verdict is what a search wants: a question of this size, or if there is a
// cause, this size as the ceiling. The zero value wants nothing.
type verdict struct {
	ask   bool
	size  roce.PathMTU
	cause error
}

func (s *search) surveyDue(now roce.Time) bool {
	if now < s.nextSurvey {
		return false
	}
	s.nextSurvey = now.Add(surveyInterval)
	return true
}

func (s *search) begin(now roce.Time, size roce.PathMTU) verdict {
	if s.step != idle || size <= roce.MinPathMTU || size <= s.size && now < s.quietUntil {
		return verdict{}
	}
	s.from, s.size, s.strikes = size, size, 0
	return s.ask(now, large)
}

func (s *search) ask(now roce.Time, next step) verdict {
	s.step, s.deadline = next, now.Add(answerWait+2*s.rtt)
	if next == small {
		return verdict{ask: true}
	}
	return verdict{ask: true, size: s.size}
}

func (s *search) rest(now roce.Time, d time.Duration) { s.step, s.deadline = idle, now.Add(d) }

func (s *search) answered(now roce.Time, size int) verdict {
	switch {
	case s.step == small && (size < int(s.size) || size >= AnySize): // or else the large one was only late
		if s.strikes++; s.strikes == strikesToHalve {
			s.size, s.strikes = s.size/2, 0
		}
		if s.size >= roce.MinPathMTU {
			return s.ask(now, large)
		}
		s.rest(now, riseInterval)
	case s.step == idle || size < int(s.size): // the answer to some other question
	case s.step == rise:
		s.rest(now, nextRise)
		return verdict{size: s.size, cause: errGrew}
	default:
		s.quietUntil = now.Add(quietFor)
		if s.rest(now, riseInterval); s.size < s.from {
			return verdict{size: s.size, cause: errBlackHole}
		}
	}
	return verdict{}
}

func (s *search) timeout(now roce.Time, current roce.PathMTU) verdict {
	switch s.step {
	case idle:
		s.size = 2 * current
		return s.ask(now, rise)
	case large:
		return s.ask(now, small)
	case small:
		s.quietUntil = now.Add(quietFor)
		fallthrough
	default:
		s.rest(now, riseInterval)
		return verdict{}
	}
}
