package daemon

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"ipoibd/internal/config"
	"ipoibd/ipoib"
	"ipoibd/roce"
	"ipoibd/tun"
)

const (
	// A worker that takes longer than maxTurn to run a job counts as stuck. So does a
	// goroutine that stays in control for that long.
	maxTurn = 3 * time.Second
	// maxJobs bounds the jobs that can wait for a stuck worker.
	maxJobs = 32
	// maxDisconnect bounds how long an exit waits for the peers to answer its DREQs.
	maxDisconnect = 300 * time.Millisecond
)

var errStopped = errors.New("the daemon is stopping")

// A dataPlane is the ipoib.Device with its workers. Any goroutine may use it.
type dataPlane struct {
	origin     time.Time // the moment at which roce.Time is zero
	device     *ipoib.Device
	events     *eventLog
	workers    []*worker
	tuns       []*tun.Device // by link
	port       uint16
	busyPoll   time.Duration
	gsoRefused gsoRefusals
	loops      routingLoops

	// controlMu serializes calls of control, so that one stopwatch can time them.
	controlMu   sync.Mutex
	controlTime stopwatch
	// eventsMu keeps the device's events in order on their way to the log.
	eventsMu sync.Mutex

	running sync.WaitGroup
	stopped chan struct{}
}

// gsoRefusals has the peers for which the kernel has refused UDP GSO, so that each is logged once.
type gsoRefusals struct {
	mu    sync.Mutex
	peers []roce.GID
}

// add records a peer, and reports whether it should be logged.
func (r *gsoRefusals) add(peer roce.GID) bool {
	// With this many, the cause is clearly on this host, and more lines would not help.
	const maxPeers = 32
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.peers) == maxPeers || slices.Contains(r.peers, peer) {
		return false
	}
	r.peers = append(r.peers, peer)
	return true
}

// newDataPlane creates the device and its workers, but does not start them. The workers
// send on changed when they find a routing loop.
func newDataPlane(cfg ipoib.Config, ifaces []*iface, events *eventLog, tuning *config.Config, changed chan<- struct{}) (*dataPlane, error) {
	p := &dataPlane{
		origin:   time.Now().Add(-time.Hour), // The protocol code takes a time of zero to mean "never".
		events:   events,
		port:     cfg.Port,
		busyPoll: tuning.BusyPoll,
		loops:    routingLoops{changed: changed},
		stopped:  make(chan struct{}),
	}
	device, err := ipoib.NewDevice(p.now(), cfg)
	if err != nil {
		return nil, err
	}
	p.device = device
	for _, i := range ifaces {
		p.tuns = append(p.tuns, i.tun)
	}
	for id := range cfg.Workers {
		w, err := newWorker(p, id, cfg.Workers, ifaces)
		if err != nil {
			p.stop()
			return nil, err
		}
		if !tuning.GSO {
			w.loop.Batch().Unsegment()
		}
		p.workers = append(p.workers, w)
	}
	return p, nil
}

func (p *dataPlane) now() roce.Time { return roce.Time(time.Since(p.origin)) }

func (p *dataPlane) start() {
	// A busy worker holds one of Go's processors even while it waits, so the other
	// goroutines need one more. See underlay.LoopOptions. Setting the number also keeps
	// Go from lowering it when the process's CPU limit falls.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), len(p.workers)+1))
	for _, w := range p.workers {
		p.running.Go(w.run)
	}
}

func (p *dataPlane) stop() {
	close(p.stopped)
	for _, w := range p.workers {
		w.quit.Store(true)
		w.loop.Wake()
	}
	p.running.Wait()
	for _, w := range p.workers {
		w.loop.Close()
	}
}

// control calls f, which may use the device's control plane. The workers keep running.
func (p *dataPlane) control(f func(now roce.Time)) {
	p.controlMu.Lock()
	defer p.controlMu.Unlock()
	p.controlTime.start()
	defer p.controlTime.reset()
	f(p.now())
	p.logEvents()
}

func (p *dataPlane) logEvents() {
	p.eventsMu.Lock()
	defer p.eventsMu.Unlock()
	for e, ok := p.device.NextEvent(); ok; e, ok = p.device.NextEvent() {
		p.events.add(e)
	}
}

// inWorkers makes each worker call job between two turns, and waits until all have done so
// or timeout fires. After an error, some workers may still call job.
func (p *dataPlane) inWorkers(timeout <-chan time.Time, job func(*worker)) error {
	done := make([]chan struct{}, len(p.workers))
	for i, w := range p.workers {
		done[i] = make(chan struct{})
		run := func() {
			job(w)
			close(done[i])
		}
		select {
		case w.jobs <- run:
			w.loop.Wake()
		case <-timeout:
			return stuckError(w)
		case <-p.stopped:
			return errStopped
		}
	}
	for i, w := range p.workers {
		select {
		case <-done[i]:
		case <-timeout:
			return stuckError(w)
		case <-p.stopped:
			return errStopped
		}
	}
	return nil
}

func stuckError(w *worker) error { return fmt.Errorf("worker %d has not run for %v", w.id, maxTurn) }

// setSockets gives the running workers the sockets of a new GID table, and returns once no
// worker uses the old ones. Before any worker has the new sockets, it calls prepare on the
// caller's thread. The first worker is paused meanwhile, so prepare may open and close the
// multicast sockets, which only that worker reads.
func (p *dataPlane) setSockets(gids []*gid, prepare func()) {
	table := newSocketTable(gids)
	first := p.workers[0]
	paused := make(chan struct{})
	resume := make(chan struct{})
	first.jobs <- func() {
		close(paused)
		<-resume
		first.setSockets(table)
	}
	first.loop.Wake()
	<-paused
	prepare()
	close(resume)
	// This cannot fail, because there is no timeout and only the caller stops the workers.
	_ = p.inWorkers(nil, func(w *worker) { w.setSockets(table) })
}

// disconnectPeers sends a DREQ on every connection, and waits a short time for the replies.
func (p *dataPlane) disconnectPeers() {
	p.control(p.device.Shutdown)
	deadline := time.Now().Add(maxDisconnect)
	for !p.quiet() && time.Now().Before(deadline) {
		time.Sleep(2 * time.Millisecond)
	}
}

// quiet reports whether all connections have closed.
func (p *dataPlane) quiet() (quiet bool) {
	p.control(func(roce.Time) { quiet = p.device.Quiet() })
	return quiet
}

func (p *dataPlane) status() (s ipoib.Status, err error) {
	// The counters are read here, because netlink could keep a worker waiting.
	tunDrops := make([]uint64, len(p.tuns))
	for link, device := range p.tuns {
		tunDrops[link], _ = device.Drops() // After an error, the last count stands.
	}
	reports := make([]ipoib.Report, len(p.workers))
	if err := p.inWorkersUnlessStuck(func(w *worker) { reports[w.id] = w.report(tunDrops) }); err != nil {
		return s, err
	}
	p.control(func(now roce.Time) { s = p.device.Status(now, reports) })
	p.loops.addTo(&s)
	return s, nil
}

// health returns an error if a worker or the control plane is stuck.
func (p *dataPlane) health() error { return p.inWorkersUnlessStuck(func(*worker) {}) }

// inWorkersUnlessStuck is inWorkers with a timeout. It also fails if a call of control would hang.
func (p *dataPlane) inWorkersUnlessStuck(job func(*worker)) error {
	if p.controlTime.exceeds(maxTurn) {
		return fmt.Errorf("the control plane has been held for %v", maxTurn)
	}
	return p.inWorkers(time.After(maxTurn), job)
}
