package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"ipoibd/internal/underlay"
	"ipoibd/ipoib"
	"ipoibd/roce"
)

// maxTurn is how long a worker may take to answer before it counts as stuck.
const maxTurn = 3 * time.Second

var errStopped = errors.New("the daemon is stopping")

// A plane is the ipoib.Device with its workers: all that goroutines share.
type plane struct {
	origin  time.Time
	journal *journal
	workers []*worker
	running sync.WaitGroup
	// unsegmented is set once UDP segmentation is turned off or refused.
	unsegmented atomic.Bool

	// mu is shared by workers for their turns. What follows changes only
	// while it is held exclusively.
	mu        sync.RWMutex
	device    *ipoib.Device
	deadline  roce.Time // the device's, which worker 0 keeps
	endpoints underlay.Table
	accounts  []account    // by GID index
	routed    []netip.Addr // the GIDs that are bound to no device
	port      uint16
	version   int // counts changes to the sockets
	stopped   bool
}

// An account says which link answers for a GID's drops, and how many of its
// sockets' have been counted.
type account struct {
	link    int
	counted uint64
}

func newPlane(cfg ipoib.Config, ifaces []*iface, j *journal, gso bool) (*plane, error) {
	// Protocol code may take a zero time to mean "never yet".
	p := &plane{origin: time.Now().Add(-time.Hour), journal: j, port: cfg.Port, deadline: roce.Never}
	p.unsegmented.Store(!gso)
	var err error
	if p.device, err = ipoib.NewDevice(p.now(), cfg); err != nil {
		return nil, err
	}
	for id := range cfg.Workers {
		w, err := newWorker(p, id, cfg.Workers, ifaces)
		if err != nil {
			p.stop()
			return nil, err
		}
		p.workers = append(p.workers, w)
	}
	return p, nil
}

func (p *plane) now() roce.Time { return roce.Time(time.Since(p.origin)) }

func (p *plane) start() {
	// A busy worker keeps its P even while it waits: see engine.Options.
	if need := len(p.workers) + 1; runtime.GOMAXPROCS(0) < need {
		runtime.GOMAXPROCS(need)
	}
	for _, w := range p.workers {
		p.running.Go(w.run)
	}
}

func (p *plane) stop() {
	p.mu.Lock()
	p.stopped = true
	p.mu.Unlock()
	for _, w := range p.workers {
		w.loop.Wake()
	}
	p.running.Wait()
	for _, w := range p.workers {
		w.loop.Close()
	}
}

// exclusive calls f between the turns of all workers, unless they have stopped.
func (p *plane) exclusive(f func(now roce.Time)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.stopped {
		f(p.now())
		p.settle(nil)
	}
}

// settle follows any use of the device: it collects the events, and wakes each
// worker, but for the caller, that would otherwise sleep through new work.
func (p *plane) settle(caller *worker) {
	for e, ok := p.device.NextEvent(); ok; e, ok = p.device.NextEvent() {
		p.journal.event(e)
	}
	p.deadline = p.device.Deadline()
	for _, w := range p.workers {
		if w != caller && (w.version != p.version || w.core.Pending() || w.deadline() < w.wakeAt) {
			w.loop.Wake()
		}
	}
}

// setEndpoints replaces the workers' sockets. The caller holds mu exclusively.
func (p *plane) setEndpoints(gids []*gid) {
	p.countSocketDrops()
	size := 0
	for _, g := range gids {
		size = max(size, int(g.index)+1)
	}
	p.endpoints, p.accounts, p.routed = make(underlay.Table, size), make([]account, size), nil
	for _, g := range gids {
		p.endpoints[g.index] = g.endpoint
		p.accounts[g.index] = account{link: g.links[0], counted: g.endpoint.Drops()}
		if g.address.Routed {
			p.routed = append(p.routed, g.address.IP())
		}
	}
	p.version++
}

func (p *plane) countSocketDrops() {
	for index, e := range p.endpoints {
		if e == nil {
			continue
		}
		a, drops := &p.accounts[index], e.Drops()
		// The kernel's counters have 32 bits.
		p.device.Worker(0).CountDrop(a.link, ipoib.DropSocketFull, uint64(uint32(drops-a.counted)))
		a.counted = drops
	}
}

func (p *plane) quiet() (quiet bool) {
	p.exclusive(func(roce.Time) { quiet = p.device.Quiet() })
	return quiet
}

func (p *plane) status() (s ipoib.Status, err error) {
	// A stuck worker would hold the lock for ever.
	if err := p.health(); err != nil {
		return s, err
	}
	err = errStopped
	p.exclusive(func(now roce.Time) {
		p.countSocketDrops()
		s, err = p.device.Status(now), nil
	})
	return s, err
}

// health wakes every worker, and returns nil once each has finished a turn. It takes no lock.
func (p *plane) health() error {
	deadline := time.Now().Add(maxTurn)
	for id, w := range p.workers {
		before := w.turns.Load()
		if !w.loop.Wake() {
			return errStopped
		}
		for pause := 20 * time.Microsecond; w.turns.Load() == before; pause = min(2*pause, maxTurn/100) {
			if time.Now().After(deadline) {
				return fmt.Errorf("worker %d has not run for %v", id, maxTurn)
			}
			time.Sleep(pause)
		}
	}
	return nil
}
