package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"time"

	"ipoibd/internal/testkit/lab"
)

func scenarios() []scenario {
	return slices.Concat(
		speedScenarios(),
		encryptedScenarios(),
		clusterScenarios(),
		routingScenarios(),
		costScenarios(),
		congestionScenarios(),
		pathScenarios(),
		wanScenarios(),
		hubScenarios(),
	)
}

// A scenario builds a network, loads it and records one figure for each of its rows.
type scenario struct {
	name       string
	rows       []row
	contenders []string // all if nil
	needsFlag  string   // A baseline that lacks this flag of ipoibd is left out.
	onlyByName bool     // It takes minutes, so a pattern does not select it.
	run        func(*trial)
}

// A row is a line of the report.
type row struct {
	name    string // unique among all scenarios
	title   string
	unit    string
	targets []target
	neutral bool // Neither a higher nor a lower figure is better.
}

// A target bounds ipoibd's median on a row, or its ratio to another median.
type target struct {
	atLeast, atMost float64 // zero for no bound
	plus            float64 // added to the upper bound, in the row's unit
	versus          string  // the contender to divide by, if any
	onRow           string  // where to find that contender's median, if not on this row
}

// A trial is one run of one scenario for one contender. It implements lab.T,
// so the lab reports failures to it and removes its hosts when it ends.
type trial struct {
	contender contender
	seconds   int
	flags     []string // further arguments for ipoibd
	rowPrefix string   // put before the name of each row that is recorded
	dir       string   // see tempDir
	results   results
	cleanups  []func()
	failed    bool
}

func (t *trial) run(f func(*trial)) {
	// Each part has a goroutine of its own, because Fatalf ends the goroutine.
	attempt := func(part func()) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			part()
		}()
		<-done
	}
	attempt(func() { f(t) })
	for _, cleanup := range slices.Backward(t.cleanups) {
		attempt(cleanup)
	}
}

func (t *trial) Helper()          {}
func (t *trial) Failed() bool     { return t.failed }
func (t *trial) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *trial) Logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "\n"+format, args...)
}

func (t *trial) Errorf(format string, args ...any) {
	t.failed = true
	t.Logf(format, args...)
}

func (t *trial) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func (t *trial) check(err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// record adds a sample to a row.
func (t *trial) record(row string, value float64) {
	fmt.Fprintf(os.Stderr, " %8s", figure(value))
	t.results.add(t.rowPrefix+row, t.contender.name, value)
}

// recordPercentile adds a percentile of the times to a row, in milliseconds.
func (t *trial) recordPercentile(row string, times lab.Durations, percent float64) {
	if len(times) == 0 {
		t.Fatalf("nothing arrived, so there is no figure for %s", row)
	}
	t.record(row, milliseconds(times.Percentile(percent)))
}

func milliseconds(d time.Duration) float64 { return 1000 * d.Seconds() }

// warmUp is how long a load on a LAN runs before it is measured.
const warmUp = time.Second

// length returns the length of a trial that the user chose.
func (t *trial) length() time.Duration { return time.Duration(t.seconds) * time.Second }

// tempDir returns the trial's own directory, which is removed when the trial ends.
func (t *trial) tempDir() string {
	if t.dir == "" {
		dir, err := os.MkdirTemp("", "ipoibd-bench")
		t.check(err)
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		t.dir = dir
	}
	return t.dir
}

// connect links the hub to each of the other hosts by the trial's contender,
// and returns once every one of them has exchanged a ping with it.
func (t *trial) connect(hub *lab.Host, others ...*lab.Host) *network {
	n := &network{address: t.contender.address}
	t.contender.join(t, n, hub, others)
	for _, h := range others {
		t.contender.join(t, n, h, []*lab.Host{hub})
	}
	for _, h := range others {
		t.awaitPing(n, h, hub)
	}
	return n
}

// connectAll links every host to every other by the trial's contender.
func (t *trial) connectAll(hosts []*lab.Host) *network {
	n := &network{address: t.contender.address}
	for i, h := range hosts {
		t.contender.join(t, n, h, slices.Concat(hosts[:i], hosts[i+1:]))
	}
	for _, h := range hosts[1:] {
		t.awaitPing(n, h, hosts[0])
	}
	return n
}

func (t *trial) awaitPing(n *network, from, to *lab.Host) {
	lab.Eventually(t, 10*time.Second, func() error { return from.PingWithin(n.address(to), 100, time.Second) })
}
