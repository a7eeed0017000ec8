package check

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"ipoibd/internal/probe/conn"
	"ipoibd/roce"
)

func reportReturnPath(s *Script) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	e, err := s.ping(c, smallEcho)
	switch {
	case err != nil:
		return "", err
	case e.Via == c:
		return "replies on the probe's connection", nil
	case e.Via == nil:
		return "replies by datagram", nil
	case s.linux():
		return "", departed("replies on the probe's connection", "sends only on a connection that it opened")
	}
	return "replies on a connection of its own", nil
}

func reportRTT(s *Script) (string, error) {
	const samples = 21
	c, err := s.warmUp()
	if err != nil {
		return "", err
	}
	var times []time.Duration
	// On a long path fewer samples do.
	for end := s.Now().Add(2 * conn.Resend); len(times) < samples && s.Now() < end; {
		start := s.Now()
		e, err := s.ping(c, smallEcho)
		if err != nil {
			return "", err
		}
		times = append(times, round(e.At.Sub(start)))
	}
	slices.Sort(times)
	return fmt.Sprintf("median %v, least %v, most %v, of %d echoes", times[len(times)/2], times[0], times[len(times)-1], len(times)), nil
}

// round keeps three significant figures.
func round(d time.Duration) time.Duration {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit)
}

func describeClass(c roce.TrafficClass) string {
	return fmt.Sprintf("DSCP %d %s", c.DSCP(), [...]string{"not-ECT", "ECT(1)", "ECT(0)", "CE"}[c.ECN()])
}

// reportMarks lists every class that has arrived so far, with what carried it.
func reportMarks(s *Script) (string, error) {
	var seen []string
	for n := range 256 {
		class := roce.TrafficClass(n)
		if on := s.Wire.Marks().Carriers(class); len(on) > 0 {
			seen = append(seen, describeClass(class)+" on "+list(on))
		}
	}
	return strings.Join(seen, "; "), nil
}

func reportCNP(s *Script) (string, error) {
	c, err := s.connect()
	if err != nil {
		return "", err
	}
	c.MarkCongested()
	for range echoTries {
		if err := s.deliver(c, c.Segment(s.Echoes.Filler(smallEcho))); err != nil {
			return "", during(err, "marked CE")
		}
		if s.Await(silence/2, func() bool { return c.CNP() != nil }) {
			return "a CNP came, with " + describeClass(*c.CNP()), nil
		}
	}
	return "no CNP: the peer ignores CE, or the path clears it", nil
}
