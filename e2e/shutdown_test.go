package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/testkit/lab"
	"ipoibd/internal/wire/mad"
)

// Each state has its own pair of hosts. Together they stop a daemon a hundred times.
func TestSIGTERMLeavesNothingBehind(t *testing.T) {
	for state, restartAndStop := range map[string]func(stopTest){
		"idle":       stopTest.whileIdle,
		"connecting": stopTest.whileConnecting,
		"loaded":     stopTest.whileLoaded,
	} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			s := stopTest{T: t}
			s.a, s.b = lab.Pair(t, lab.Link{})
			s.routes = s.a.IP("-4 route show table all")
			s.onA, s.onB = lab.Connect(s.a, s.b)
			s.stop()
			for range 33 {
				restartAndStop(s)
			}
		})
	}
}

// A stopTest stops a's daemon again and again, while b's keeps running.
type stopTest struct {
	*testing.T
	a, b     *lab.Host
	onA, onB *lab.Daemon
	routes   string // a's, before its daemon first started
}

func (s stopTest) stop() {
	s.Helper()
	took := s.onA.Stop()
	if took > time.Second {
		s.Errorf("stopping took %v", took)
	}
	if devices := s.a.IP("link show"); strings.Contains(devices, "ib0") {
		s.Fatalf("stopping left the device:\n%s", devices)
	}
	if now := s.a.IP("-4 route show table all"); now != s.routes {
		s.Fatalf("stopping left routes:\n%s", now)
	}
	sockets := s.a.Run("ss", "-Hlntuxw")
	if strings.Contains(sockets, ":4791 ") || strings.Contains(sockets, ":9791 ") || strings.Contains(sockets, "ipoibd") {
		s.Fatalf("stopping left sockets:\n%s", sockets)
	}
}

func (s stopTest) whileIdle() {
	s.onA.Restart()
	must(s.T, s.a.Ping(s.b.Overlay4, fullSize))
	s.stop()
	// Only a DREQ can have told the peer this soon. It may dial again, with
	// packets left from an earlier round.
	lab.Eventually(s, recovery, func() error {
		if left := s.onB.Connections(s.a.IPv4); len(left) > 0 && left[0].State != "connecting" {
			return fmt.Errorf("the peer still holds %+v", left)
		}
		return nil
	})
}

func (s stopTest) whileConnecting() {
	dropCM := s.b.Drop(lab.CM)
	defer dropCM.Remove()
	s.onA.Restart()
	nudge(s.T, s.a, s.b.Overlay4)
	awaitConnecting(s.T, s.onA, s.b)
	s.stop()
}

func (s stopTest) whileLoaded() {
	s.onA.Restart()
	stopA := blast(s.T, s.a, s.b.Overlay4)
	defer stopA()
	stopB := blast(s.T, s.b, s.a.Overlay4)
	defer stopB()
	lab.Eventually(s, patience, func() error {
		if n := s.onA.Metrics().Sum("port_data_transmitted_bytes_total"); n < 1<<20 {
			return fmt.Errorf("only %v bytes were sent", n)
		}
		return nil
	})
	s.stop()
}

func awaitConnecting(t *testing.T, d *lab.Daemon, peer *lab.Host) {
	t.Helper()
	lab.Eventually(t, patience, func() error {
		if got := d.Connections(peer.IPv4); len(got) == 0 || got[0].State != "connecting" {
			return fmt.Errorf("%s is not connecting: %+v", d.Host.Name, got)
		}
		return nil
	})
}

func TestSIGINTDisconnectsAPeerThatNeverAnswers(t *testing.T) {
	s := scriptedPair(t, lab.Link{}, underlays["IPv4"])
	s.dial(1024, 0)
	s.echo(100)
	s.daemon.Signal(syscall.SIGINT)
	if code := s.daemon.Wait(time.Second); code != 0 {
		t.Errorf("exit code %d", code)
	}
	if dreq := s.awaitMAD(mad.AttrDREQ).(*mad.DREQ); dreq.RemoteQPN != scriptRCQPN {
		t.Errorf("the DREQ names QPN %#x", dreq.RemoteQPN)
	}
}
