package rc

import (
	"time"

	"ipoibd/roce"
)

const (
	// Surveys begin on whole seconds of the wall clock. A long path takes only the
	// multiples of 2, 4, ... seconds, so that they are surveySpacing round trips apart.
	surveyTick    = time.Second
	surveySpacing = 14
	// One in thoroughEvery takes nothing for granted.
	thoroughEvery = 8
	// A new connection may make earlySurveys without waiting for the clock.
	earlySurveys = 3

	// A delay is steady once it has not fallen for steadyTime.
	steadyTime = 100 * time.Millisecond
)

// baseRTT is the round trip that the connection would see if it queued nothing.
// Any sample may lower it, but only a [survey] raises it.
type baseRTT struct {
	least  time.Duration // of the samples since the last survey began
	jitter time.Duration // how far above that an empty path keeps them
}

func (b *baseRTT) rtt() time.Duration { return b.least + b.jitter }

// target returns the queueing delay that a connection may cause.
func (b *baseRTT) target() time.Duration { return max(minTargetDelay, b.rtt()/8) }

// surveyor knows what the path would be like without the connection. It decides
// when to [survey], and what to believe.
//
// Connections at one bottleneck must survey together, or each would take the
// others' queue for a stranger's. The wall clock gives them the moment. Where
// clocks disagree, a steady delay that falls tells that another has begun.
type surveyor struct {
	base     baseRTT
	distance time.Duration // what a thorough survey has shown to be no queue, or 0
	provenAt Rate          // the rate before that survey
	contest  contest
	survey   survey

	clock   Clock
	surveys int
	tickAt  roce.Time
	endedAt roce.Time // of the last survey

	delay  time.Duration // above the base, smoothed over rounds
	fellAt roce.Time     // end of the last round in which it fell
}

// load is what a connection puts on its path.
type load struct {
	rtt           time.Duration // smoothed
	bytes, packet int           // delivered in that time, and in one packet
	pressing      bool          // the window has lately held data back
}

func (v *surveyor) due(now roce.Time) bool { return now >= v.tickAt }

// tick begins a survey if this is its moment, and if there is delay to explain.
func (v *surveyor) tick(now roce.Time, l load) {
	wall := time.Duration(now)
	if v.clock != nil {
		wall = time.Duration(v.clock.Now().UnixNano())
	}
	interval := surveyTick
	for interval < surveySpacing*l.rtt && !v.starved(l) {
		interval *= 2
	}
	v.tickAt = now.Add(surveyTick - wall%surveyTick)
	onTime := wall%interval < max(l.rtt, shortestSurvey)
	if onTime && (v.contest.on() || max(l.rtt-v.base.rtt(), v.delay) > v.base.target()/2) {
		v.begin(now, l, false)
	}
}

// starved reports whether the window waits for a survey to let it grow. On a long
// path the next one that is due may be many seconds away.
func (v *surveyor) starved(l load) bool {
	if v.contest.on() {
		return v.contest.blind && l.bytes >= restartWindow/2
	}
	return l.bytes < measurableWindow && l.rtt > 2*v.base.rtt()
}

func (v *surveyor) begin(now roce.Time, l load, unscheduled bool) {
	if !l.pressing || v.survey.running() && !v.survey.unscheduled {
		return
	}
	// A small part of a full link is hard to see, so a proof holds only near its rate.
	if rate := rateOf(l.bytes, l.rtt); v.distance == 0 || rate > v.provenAt*5/4 || v.surveys%thoroughEvery == 0 {
		v.distance, v.provenAt = 0, rate
	}
	v.survey = newSurvey(now, l, min(v.distance, v.base.rtt()))
	v.survey.unscheduled = unscheduled
}

// endRound takes the least sample of each round outside a survey.
func (v *surveyor) endRound(now roce.Time, rtt time.Duration, l load) {
	delay := rtt - v.base.rtt()
	join := v.othersSurvey(now, rtt, delay)
	v.delay += (delay - v.delay) / 8
	if join || v.untried(now, rtt) && min(delay, 2*v.delay) > v.base.target()/2 {
		v.begin(now, l, true)
	}
}

// othersSurvey reports whether a steady delay has just fallen.
func (v *surveyor) othersSurvey(now roce.Time, rtt, delay time.Duration) bool {
	fell := delay < v.delay*4/5
	if v.contest.on() { // the cuts of rivals take that much off all the time
		fell = delay < v.delay/2
	}
	if !fell {
		return false
	}
	steady := now.Sub(v.fellAt) >= max(steadyTime, surveySpacing*rtt)
	v.fellAt = now
	return steady && now.Sub(v.endedAt) >= surveyTick/4 && v.delay > 2*v.base.target()+v.base.jitter
}

// untried reports whether a new connection should survey at once, where that is
// cheap. Jitter would hold it back until the clock calls, and grows with the rate.
func (v *surveyor) untried(now roce.Time, rtt time.Duration) bool {
	jittery := v.base.jitter > v.base.target() && now.Sub(v.endedAt) >= 2*surveyRounds*rtt
	cheap := rtt >= pacedRTT && surveySpacing*rtt <= surveyTick
	return cheap && (v.surveys == 0 || v.surveys < earlySurveys && jittery)
}

// sample takes each RTT sample, and reports whether it has ended a survey.
func (v *surveyor) sample(now roce.Time, rtt time.Duration, window int) bool {
	if v.base.least = lowerRTT(v.base.least, rtt); rtt < minTargetDelay {
		v.contest = contest{} // too short to hide a queue
	}
	if !v.survey.running() || !v.survey.sample(now, rtt) {
		return false
	}
	v.surveys++
	v.judge(&v.survey, window)
	v.survey, v.delay, v.fellAt, v.endedAt = survey{}, 0, now, now
	return true
}

func (v *surveyor) judge(s *survey, window int) {
	found := s.found()
	if found.least == 0 { // the sender fell idle
		return
	}
	// New delay may also be a longer route. Then the contest wins the rate back, and ends.
	crowded := found.least-found.jitter > v.base.rtt()+v.base.target() || s.thorough && s.linkFull()
	crowded = crowded && found.least >= minTargetDelay
	if crowded && s.unscheduled { // It may be our own kind, caught between surveys.
		return
	}
	v.base = found
	v.contest.judge(crowded, s.share(), window)
	switch {
	case v.contest.on():
		v.distance = 0
	case s.thorough:
		v.distance = found.rtt()
	case found.rtt() > v.distance+found.target()+found.jitter/2:
		v.distance = 0 // a queue may be creeping up
	}
}
