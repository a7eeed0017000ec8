package probe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"ipoibd/roce"
)

const (
	// The checks end after checkLimit and the last disconnects after
	// leaveLimit more, which keeps a run well within 20 s.
	checkLimit = 16 * time.Second
	leaveLimit = 1500 * time.Millisecond
	// searchLimit is the wait for the first sign of life, and patience that
	// for any later answer. Whatever is unanswered goes again after resend.
	searchLimit = 4 * time.Second
	patience    = 2 * time.Second
	resend      = 250 * time.Millisecond
	// silence is how long something forbidden must fail to happen.
	silence = 200 * time.Millisecond
)

// Config says whom to probe, and as whom.
type Config struct {
	// Local and Peer are underlay addresses, Addr and Target their overlay ones.
	Local, Peer  netip.Addr
	Addr, Target netip.Addr
	// Group, if set, is where to look for a peer that ignores a unicast copy
	// of a broadcast.
	Group            netip.Addr
	Port, SourcePort uint16
	PKey             roce.PKey
	QKey             roce.QKey
	// QPN is the probe's first UD QPN. Zero means a random one.
	QPN roce.QPN
	// MTU is the IP MTU to offer, and PathMTU the largest that the local link carries.
	MTU     int
	PathMTU roce.PathMTU
	DSCP    uint8
	Seed    uint64

	// Capture, if set, receives a pcap file of the exchange.
	Capture io.Writer
	// Progress, if set, is given each result as soon as it is known.
	Progress func(Result)
}

// Wire is the probe's network and clock.
type Wire interface {
	Now() roce.Time
	// Send empties the batch. An error says why a packet did not leave.
	Send(*roce.Batch) error
	// Receive returns what has arrived, valid until the next call. It waits for
	// something to arrive, but no longer than until the deadline.
	Receive(deadline roce.Time) []roce.Train
}

// Run runs every check and disconnects. The report is complete whatever
// happens; an error concerns the capture alone.
func Run(ctx context.Context, wire Wire, config Config) (*Report, error) {
	s := newSession(wire, config, ctx.Done())
	report := &Report{Target: config.Target, Peer: config.Peer, Local: config.Local}
	start := wire.Now()
	for _, c := range checks {
		began := wire.Now()
		result := s.judge(c, report)
		result.Name, result.Rule, result.Seconds = c.name, c.rule, wire.Now().Sub(began).Seconds()
		report.Checks = append(report.Checks, result)
		if config.Progress != nil {
			config.Progress(result)
		}
	}
	s.interrupt, s.deadline = nil, wire.Now().Add(leaveLimit)
	s.hangUp(leaveLimit)

	if s.peer.QPN != 0 {
		report.LinkAddress = s.peer.String()
	}
	report.OK, report.Seconds = report.count(Fail) == 0, wire.Now().Sub(start).Seconds()
	return report, s.capture.err
}

// judge runs one check, if the results so far allow it.
func (s *session) judge(c check, report *Report) Result {
	if c.needs != "" && !report.passed(c.needs) {
		return Result{Verdict: Skip, Seen: "needs " + c.needs}
	}
	if s.over() {
		return s.cutShort(c, report)
	}
	s.report, s.oddities = report, nil
	seen, err := c.run(s)

	f, found := errors.AsType[*finding](err)
	switch {
	case s.over():
		return s.cutShort(c, report)
	case !found && c.informs:
		return Result{Verdict: Info, Seen: seen}
	case !found:
		return Result{Verdict: Pass, Seen: seen}
	case f.verdict == Fail && c.informs:
		return Result{Verdict: Skip, Seen: f.Error()}
	case f.verdict == Fail:
		return Result{Verdict: Fail, Expected: f.expected, Seen: f.seen + s.oddities.String()}
	}
	return Result{Verdict: f.verdict, Expected: f.expected, Seen: f.seen}
}

// cutShort is the result of a check that had no time. An unfinished run must
// not pass, so this is a failure unless there is one already.
func (s *session) cutShort(c check, report *Report) Result {
	why := fmt.Sprintf("the probe's %v ran out", checkLimit)
	if s.interrupted() {
		why = "the probe was interrupted"
	}
	if c.informs || report.count(Fail) > 0 {
		return Result{Verdict: Skip, Seen: why}
	}
	return Result{Verdict: Fail, Expected: "time to finish", Seen: why}
}

// finding is any end of a check but a pass, and the only error that one returns.
type finding struct {
	verdict        Verdict
	expected, seen string
}

func (f *finding) Error() string { return "expected " + f.expected + ", saw " + f.seen }

func failed(expected, seen string, args ...any) error {
	return &finding{Fail, expected, fmt.Sprintf(seen, args...)}
}

func departed(expected, seen string, args ...any) error {
	return &finding{Departure, expected, fmt.Sprintf(seen, args...)}
}

func skipped(why string, args ...any) error {
	return &finding{verdict: Skip, seen: fmt.Sprintf(why, args...)}
}

// during adds the circumstances to what a finding expected. Nil stays nil.
func during(err error, format string, args ...any) error {
	if f, ok := errors.AsType[*finding](err); ok {
		f.expected += " " + fmt.Sprintf(format, args...)
	}
	return err
}
