package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// The rates of the two steps, as parts of the rate before.
	withdrawnPart, returnedPart = 1.0 / 8, 7.0 / 8
	// A survey lasts surveyRounds round trips, and at least shortestSurvey, which
	// allows for clocks that differ and hosts that are busy.
	surveyRounds   = 3
	shortestSurvey = 25 * time.Millisecond
	// A spell has at least spellSamples, and lasts half a round trip.
	spellSamples = 4
)

// A survey is an experiment that tells the connection's own queue from other delay.
//
//	step        rate             shows
//	withdraw    an eighth        the base RTT: distance, jitter and the queue of others
//	return      seven eighths    whether others keep the link full: only then does the RTT rise
//
// Samples belong to the step in which their packets left.
type survey struct {
	startAt, returnAt, endAt roce.Time
	slow, fast               Rate
	rttBefore                time.Duration
	thorough                 bool // it withdraws for longer than any packet of ours can be queued
	unscheduled              bool // others may not be surveying just now

	// Jitter shows in every spell, and a queue that can be emptied does not.
	// So the base is the highest sample of the quietest spell.
	least           time.Duration
	spell, quietest spell
	spells          int

	returned time.Duration // the least sample a round trip into the return
}

// newSurvey begins one. Of the RTT, distance is known to be no queue, unless it is 0.
func newSurvey(now roce.Time, l load, distance time.Duration) survey {
	withdrawal := max(l.rtt-distance, 0) * 5 / 4
	if distance == 0 {
		withdrawal += l.rtt / 4 // for a spell
	}
	// A slow connection withdraws less, to leave enough samples.
	slow := max(int(withdrawnPart*float64(l.bytes)), min(spellSamples*l.packet, l.bytes/4))
	return survey{
		startAt: now, returnAt: now.Add(withdrawal), endAt: now.Add(max(surveyRounds*l.rtt, shortestSurvey)),
		slow: rateOf(slow, l.rtt), fast: rateOf(int(returnedPart*float64(l.bytes)), l.rtt),
		rttBefore: l.rtt, thorough: distance == 0,
	}
}

func (s *survey) running() bool { return s.endAt != 0 }

// rate returns the limit at this moment, or 0 for none.
func (s *survey) rate(now roce.Time) Rate {
	switch {
	case now < s.returnAt:
		return s.slow
	case now < s.endAt:
		return s.fast
	}
	return 0
}

// sample reports whether the survey is complete.
func (s *survey) sample(now roce.Time, rtt time.Duration) bool {
	sent := now.Add(-rtt)
	if sent < s.startAt || sent >= s.endAt {
		return sent >= s.endAt
	}
	if rtt < s.least && s.spell.samples == 1 {
		s.spell = spell{} // the queue is still draining
	}
	if rtt < s.least*3/4-minTargetDelay/4 {
		s.spells = 0 // and was, in the spells so far
	}
	s.least = lowerRTT(s.least, rtt)
	if s.spell.add(sent, rtt) {
		if s.spells++; s.spells == 1 || s.spell.high < s.quietest.high {
			s.quietest = s.spell
		}
		s.spell = spell{}
	}
	if sent.Sub(s.returnAt) >= s.rttBefore*3/4 {
		s.returned = lowerRTT(s.returned, rtt)
	}
	return false
}

// found returns the base RTT. One spell may have met a queue, and shows no jitter.
func (s *survey) found() baseRTT {
	if s.spells < 2 {
		return baseRTT{least: s.least}
	}
	// Samples that lie close together far above the least have met one too.
	return baseRTT{least: s.least, jitter: min(s.quietest.high-s.least, 3*(s.quietest.high-s.quietest.low))}
}

// linkFull reports whether the return has queued, though it was slower than before.
func (s *survey) linkFull() bool {
	b := s.found()
	return s.returned-b.rtt() > max(b.jitter/2, b.rtt()/32)
}

// share returns the connection's part of a full link. The RTT fell by that, as
// far as the withdrawal went.
func (s *survey) share() float64 {
	withdrawn := float64(min(s.returnAt.Sub(s.startAt), s.rttBefore)) * (1 - returnedPart*float64(s.slow)/float64(s.fast))
	return float64(s.rttBefore-s.least) / max(withdrawn, 1)
}

// spell sums up RTT samples that follow each other.
type spell struct {
	low, high time.Duration
	samples   int
	since     roce.Time // when the first was sent
}

// add takes the sample of a packet that left at sent, and reports whether s is complete.
func (s *spell) add(sent roce.Time, rtt time.Duration) bool {
	if s.samples == 0 {
		s.since = sent
	}
	s.low, s.high, s.samples = lowerRTT(s.low, rtt), max(s.high, rtt), s.samples+1
	return s.samples >= spellSamples && sent.Sub(s.since) >= s.low/2
}
