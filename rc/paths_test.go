//go:build !race

package rc

import (
	"testing"
	"time"
)

// path is a bottleneck with a queue of that length, so far away.
func path(port Rate, queue, delay, jitter time.Duration) fabricConfig {
	return fabricConfig{
		mtu: 1024, nic: 2 * Gbit, port: port, buffer: int(port.bytesIn(queue)),
		delay: max(delay, 20*us), jitter: jitter, wake: 100 * us, skew: 2 * ms, window: 8 << 20,
	}
}

func busy(c fabricConfig) fabricConfig {
	c.wake = 8 * ms
	return c
}

// A TCP stream, from its start, fills the path and keeps the queue short.
func TestFabricAloneOnAPath(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		path  fabricConfig
		use   float64 // of the line rate, of which headers take 0.05
		queue time.Duration
	}{
		"slow":             {path(2*Mbit, 200*ms, 0, 0), 0.88, 25 * ms},
		"near":             {path(50*Mbit, 200*ms, 0, 0), 0.92, 5 * ms},
		"jittery":          {path(50*Mbit, 100*ms, 5*ms, 10*ms), 0.83, 12 * ms},
		"jittery, shallow": {path(50*Mbit, 10*ms, 5*ms, 10*ms), 0.8, 10 * ms},
		"all jitter":       {path(50*Mbit, 100*ms, 0, 10*ms), 0.83, 12 * ms},
		"slightly jittery": {path(200*Mbit, 100*ms, 0, 2*ms), 0.88, 4 * ms},
		"long":             {path(50*Mbit, 100*ms, 50*ms, 0), 0.85, 20 * ms},
		"long, shallow":    {path(50*Mbit, 10*ms, 50*ms, 0), 0.65, 10 * ms},
		"long, busy hosts": {busy(path(50*Mbit, 100*ms, 50*ms, 0)), 0.65, 20 * ms},
		"long, fast":       {path(200*Mbit, 100*ms, 50*ms, 0), 0.82, 20 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			model(t, tc.path, func(t *testing.T, f *fabric) {
				f.tunnelledTCP()
				const d = 10 * time.Second
				use := float64(f.run(d)[0]) / float64(f.port)
				t.Logf("goodput %.3f of the line rate, mean queue %v, %d drops", use, f.meanQueue(d), f.drops)
				if use < tc.use || f.meanQueue(d) > tc.queue {
					t.Errorf("want %v and %v", tc.use, tc.queue)
				}
			})
		})
	}
}

func TestFabricShareAmongRivals(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		path      fabricConfig
		rivals    int
		maxWindow float64 // of a rival that never overflows the queue
	}{
		"short queue":    {path(200*Mbit, 5*ms, 0, 0), 1, 0},
		"deep queue":     {path(50*Mbit, 50*ms, 0, 0), 1, 0},
		"far":            {path(50*Mbit, 50*ms, 10*ms, 0), 1, 0},
		"four rivals":    {path(50*Mbit, 50*ms, 0, 0), 4, 0},
		"standing queue": {path(50*Mbit, 200*ms, 0, 0), 1, 100},
	} {
		for order, lead := range map[string]time.Duration{"first": -2 * time.Second, "together": 0, "last": 2 * time.Second} {
			t.Run(name+", "+order, func(t *testing.T) {
				t.Parallel()
				model(t, tc.path, func(t *testing.T, f *fabric) {
					var rivals []*tcpFlow
					f.at(f.now.Add(max(-lead, 0)), func() {
						for range tc.rivals {
							l := f.bareTCP()
							if rivals = append(rivals, l); tc.maxWindow > 0 {
								l.maxWindow = tc.maxWindow
							}
						}
					})
					f.at(f.now.Add(max(lead, 0)), func() { f.tunnelledTCP() })
					f.run(lead.Abs())
					theirs := func() (sum int) {
						for _, l := range rivals {
							sum += l.goodput
						}
						return sum / tc.rivals
					}
					const d = 10 * time.Second
					before := theirs()
					ours := f.run(d)[0]
					share := float64(ours) / float64(ours+rateOf(theirs()-before, d))
					t.Logf("%.2f of what it and one rival carry", share)
					most := 0.65
					if tc.rivals > 1 && lead > 0 {
						most = 0.7 // From the whole link to a fifth is a long way for CUBIC.
					}
					if share < 0.3 || share > most {
						t.Error("want 0.3 to", most)
					}
				})
			})
		}
	}
}

// Connections that have fought a rival must not go on to fight each other.
func TestFabricQueueShortensWhenTheRivalLeaves(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		senders      int
		delay, queue time.Duration
	}{
		"one, far": {1, 10 * ms, 7 * ms}, "four": {4, 0, 10 * ms}, "sixteen, far": {16, 10 * ms, 20 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			model(t, path(50*Mbit, 80*ms, tc.delay, 0), func(t *testing.T, f *fabric) {
				rival := f.bareTCP()
				for range tc.senders {
					f.connect()
					f.run(170 * ms)
				}
				f.run(3 * time.Second)
				rival.maxWindow = 0
				f.run(5 * time.Second)
				wantShared(t, f, 0.95, tc.queue)
			})
		})
	}
}

func TestFabricCrowdOfOurOwnKind(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		senders               int
		stagger, delay, queue time.Duration
	}{
		"four far in turn":     {4, 1300 * ms, 10 * ms, 12 * ms},
		"sixteen in turn":      {16, 330 * ms, 0, 20 * ms},
		"sixteen far together": {16, 0, 10 * ms, 20 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			model(t, path(50*Mbit, 80*ms, tc.delay, 0), func(t *testing.T, f *fabric) {
				for range tc.senders {
					f.connect()
					f.run(tc.stagger)
				}
				f.run(4 * time.Second)
				wantShared(t, f, 0.95, tc.queue)
			})
		})
	}
}

// Without a common clock, surveys meet only by joining in. That fails in a
// crowd, whose members then share the queue as TCP flows would.
func TestFabricClocksThatDisagree(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		senders int
		skew    time.Duration
		jain    float64
		queue   time.Duration
	}{
		"slightly": {8, 10 * ms, 0.95, 15 * ms},
		"a pair":   {2, time.Second, 0.85, 30 * ms},
		"a crowd":  {8, time.Second, 0.6, 80 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := path(50*Mbit, 80*ms, 0, 0)
			cfg.skew = tc.skew
			model(t, cfg, func(t *testing.T, f *fabric) {
				for range tc.senders {
					f.connect()
					f.run(330 * ms)
				}
				f.run(2 * time.Second)
				wantShared(t, f, tc.jain, tc.queue)
			})
		})
	}
}

func TestFabricJitterComesAndGoes(t *testing.T) {
	t.Parallel()
	model(t, path(50*Mbit, 100*ms, 5*ms, 0), func(t *testing.T, f *fabric) {
		f.connect()
		f.run(1500 * ms)
		f.jitter = 10 * ms
		f.run(4 * time.Second)
		wantShared(t, f, 0.95, 15*ms)
		f.jitter = 0
		f.run(2 * time.Second)
		wantShared(t, f, 0.95, 6*ms)
	})
}

// The delay of a longer route shrinks the window to nothing, until a survey excuses it.
func TestFabricRouteTurnsVeryLongAndBack(t *testing.T) {
	t.Parallel()
	for delay, patience := range map[time.Duration]time.Duration{50 * ms: 4 * time.Second, 100 * ms: 7 * time.Second} {
		t.Run(delay.String(), func(t *testing.T) {
			t.Parallel()
			model(t, path(20*Mbit, 100*ms, 0, 0), func(t *testing.T, f *fabric) {
				f.tunnelledTCP()
				f.run(300 * ms)
				f.delay = delay
				f.run(patience)
				const d = 2 * time.Second
				if rate := f.run(d)[0]; rate < 10*Mbit {
					t.Errorf("%d Mbit/s after %v on the longer route", rate/Mbit, patience)
				}
				f.delay = 20 * us
				f.run(5 * time.Second)
				if rate := f.run(d)[0]; rate < 17*Mbit || f.meanQueue(d) > 15*ms {
					t.Errorf("%d Mbit/s and %v of queue on the short route again", rate/Mbit, f.meanQueue(d))
				}
			})
		})
	}
}

func TestFabricClocksThatStep(t *testing.T) {
	t.Parallel()
	model(t, path(50*Mbit, 80*ms, 0, 0), func(t *testing.T, f *fabric) {
		for range 4 {
			f.connect()
		}
		for _, ahead := range []time.Duration{time.Hour + 400*ms, 700 * ms} {
			for _, c := range f.conns {
				f.run(330 * ms)
				c.sender.qp.requester.window.path.clock = hostClock{f, ahead}
			}
		}
		f.run(5 * time.Second)
		wantShared(t, f, 0.95, 10*ms)
	})
}

func wantShared(t *testing.T, f *fabric, fairness float64, queue time.Duration) {
	const d = 5 * time.Second
	rates := f.run(d)
	t.Logf("%d Mbit/s, Jain %.3f, mean queue %v", total(rates)/Mbit, jain(rates), f.meanQueue(d))
	if total(rates) < 44*Mbit || jain(rates) < fairness || f.meanQueue(d) > queue {
		t.Errorf("want 44, %v and %v", fairness, queue)
	}
}
