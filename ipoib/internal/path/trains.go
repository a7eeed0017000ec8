package path

import (
	"time"

	"ipoibd/roce"
)

// Some drivers take a train of packets, and spoil all but the first. When there
// is reason to suspect one, the far end is asked a question that rides in a train:
//
//	step     answered          unanswered
//	inTrain  trains are sound  alone
//	alone    a strike; inTrain stop: it is silent, however it is asked
//
// After enough strikes the path does without trains, and tries one now and then.
type trainStep uint8

const (
	resting trainStep = iota
	inTrain
	alone
)

const (
	// TrainQuestion is the size of the question, by which its answer is known.
	TrainQuestion = 160
	loneQuestion  = 96
	// Under 30 % of random loss, one test in 4,000 has this many strikes.
	strikesToSplit = 6
	trainRest      = 10 * time.Second
	trainRetry     = 30 * time.Second
)

type trains struct {
	spoiled, suspected bool
	step               trainStep
	strikes            int
	deadline           roce.Time // of the step, or else of the rest
}

// Spoils reports whether trains fail on the path, though single packets pass.
func (p *Path) Spoils() bool { return p.trains.spoiled }

// SuspectTrains has [Path.Advance] check that trains get through, unless that was done of late.
func (p *Path) SuspectTrains(now roce.Time) {
	if p.trains.step == resting && now >= p.trains.deadline {
		p.trains.suspected = true
	}
}

func (p *Path) askOfTrains(now roce.Time, step trainStep) {
	p.trains.step, p.trains.deadline = step, now.Add(answerWait+2*p.search.rtt)
	if step == inTrain {
		p.events.Push(Event{Kind: AskInTrain})
	} else {
		p.events.Push(Event{Kind: Ask, Size: loneQuestion})
	}
}

func (p *Path) trainsAnswered(now roce.Time, size int) {
	switch t := &p.trains; {
	case t.step == resting:
	case size >= TrainQuestion && (t.step == inTrain || size < AnySize): // it may be late
		p.judgeTrains(now, false, trainRest)
	case t.step == alone && t.strikes+1 == strikesToSplit:
		p.judgeTrains(now, true, trainRetry)
	case t.step == alone:
		t.strikes++
		p.askOfTrains(now, inTrain)
	}
}

func (p *Path) trainsTimeout(now roce.Time) {
	switch t := &p.trains; {
	case t.step == resting && p.State() != Live:
		t.suspected, t.deadline = false, now.Add(trainRest)
	case t.step == resting && p.Searching():
		t.deadline = now.Add(answerWait)
	case t.step == resting:
		t.suspected, t.strikes = false, 0
		p.askOfTrains(now, inTrain)
	case t.spoiled:
		p.judgeTrains(now, true, trainRetry)
	case t.step == inTrain && !p.Searching():
		p.askOfTrains(now, alone)
	default:
		t.suspected = p.Searching()
		p.judgeTrains(now, false, quietFor)
	}
}

func (p *Path) judgeTrains(now roce.Time, spoiled bool, rest time.Duration) {
	t := &p.trains
	if t.step, t.deadline = resting, now.Add(rest); spoiled != t.spoiled {
		t.spoiled = spoiled
		p.events.Push(Event{Kind: Trains})
	}
}

func (p *Path) trainsDeadline() roce.Time {
	if p.trains.step == resting && !p.trains.spoiled && !p.trains.suspected {
		return roce.Never
	}
	return p.trains.deadline
}
