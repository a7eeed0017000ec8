//go:build soak

package e2e

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"ipoibd/internal/lab"
	"ipoibd/internal/secure"
)

var soakTime = flag.Duration("soak", 30*time.Minute, "how long TestSoakDaemons runs; at least a minute")

// soakGauges are the resources that must stay flat, with the growth that is
// put down to noise.
var soakGauges = []struct {
	name  string
	slack float64
}{
	{"process_resident_memory_bytes", 8 << 20},
	{"go_memstats_next_gc_bytes", 4 << 20}, // Follows the live heap, and not the garbage.
	{"go_goroutines", 2},
	{"process_open_fds", 4 * 12}, // The spare source ports of each kind of traffic open on first use.
}

// One daemon runs throughout, under TCP in both directions and 1 % frame loss.
// Its peer is restarted every few seconds, by SIGKILL and SIGTERM in turn.
func TestSoakDaemons(t *testing.T) {
	t.Run("clear text", func(t *testing.T) { soakDaemons(t) })
	t.Run("with a key", func(t *testing.T) { soakDaemons(t, "--key-file", savedFile(t, secure.GenerateKey())) })
}

func soakDaemons(t *testing.T, flags ...string) {
	t.Parallel()
	const cycle = 5 * time.Second
	if *soakTime < time.Minute {
		t.Fatal("-soak must be at least a minute")
	}
	sw := lab.NewSwitch(t, lab.Link{NoOffloads: true})
	a, b := sw.AddHost(), sw.AddHost()
	// With BBR, a socket whose interface vanishes for a moment can be left with a
	// timer of minutes. Reno is the one other choice that every namespace has.
	for _, h := range []*lab.Host{a, b} {
		h.Sysctl("net.ipv4.tcp_congestion_control", "reno")
	}
	loss := sw.Drop(lab.RoCE + " " + lab.Percent(1))
	survivor, peer := lab.Connect(a, b, append(flags, "--connections", "2", "--max-rate", "10mbit")...)
	streams := []*lab.Stream{a.Stream(b, b.Overlay4), b.Stream(a, a.Overlay4)}

	samples := make([][]float64, len(soakGauges))
	tick := time.NewTicker(cycle)
	defer tick.Stop()
	restarts := 0
	for start := time.Now(); time.Since(start) < *soakTime; restarts++ {
		<-tick.C
		if restarts%2 == 0 {
			peer.Stop()
		}
		peer.Restart()
		for _, s := range streams {
			// More than could have been on its way when the peer went.
			goal := s.Received() + 256<<10
			lab.Eventually(t, 20*time.Second, func() error {
				if s.Received() < goal {
					return fmt.Errorf("TCP has stalled after restart %d", restarts)
				}
				return nil
			})
		}

		metrics, line := survivor.Metrics(), ""
		for i, g := range soakGauges {
			samples[i] = append(samples[i], metrics.Sum(g.name))
			line += fmt.Sprintf(" %s %.0f", g.name, metrics.Sum(g.name))
		}
		if restarts%12 == 0 {
			t.Logf("%6v%s", time.Since(start).Round(time.Second), line)
		}
	}

	var moved int64
	for _, s := range streams {
		if err := s.Stop(); err != nil {
			t.Error(err)
		}
		moved += s.Received()
	}
	t.Logf("%d restarts, %d frames lost, %d MiB delivered intact", restarts, loss.Packets(), moved>>20)
	if loss.Packets() == 0 {
		t.Error("no frame was lost")
	}

	// The first quarter is warm-up. Compare the medians of the second and the last.
	for i, g := range soakGauges {
		quarter := len(samples[i]) / 4
		median := func(q int) float64 {
			return slices.Sorted(slices.Values(samples[i][q*quarter:][:quarter]))[quarter/2]
		}
		t.Logf("%s: %.0f in the second quarter, %.0f in the last", g.name, median(1), median(3))
		if median(3) > median(1)+g.slack {
			t.Errorf("%s grew by more than %.0f", g.name, g.slack)
		}
	}
	lab.Eventually(t, 20*time.Second, func() error {
		if held := survivor.Metrics().Sum("buffer_bytes"); held != 0 {
			return fmt.Errorf("the idle daemon holds %v bytes of packets", held)
		}
		return lab.Agree(survivor, peer, 2)
	})
}
