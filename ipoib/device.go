package ipoib

import (
	"errors"
	"math/rand/v2"

	"ipoibd/rc"
	"ipoibd/roce"
)

// Buffer limits, in bytes. They are reached only when something is wrong.
const (
	controlMemory   = 28 << 20 // held packets and datagrams
	workerMemory    = 24 << 20 // connections, shared out among the workers
	minWorkerMemory = 8 << 20
)

// Device is one RoCE device, with its GID table and QP1, and the IPoIB links on it.
type Device struct {
	config   Config
	random   *rand.Rand
	instance uint32
	gids     map[roce.GIDIndex]*GIDEntry
	links    []*link
	workers  []*Worker
	conns    map[roce.QPN]*conn
	events   fifo[Event]
	stopping bool
	deadline roce.Time

	// pool is the control plane's. The first worker, which sends and delivers
	// what the control plane produces, returns those buffers.
	pool *rc.Pool
}

// NewDevice returns a device with no GIDs, whose links are down.
func NewDevice(_ roce.Time, config Config) (*Device, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	d := &Device{
		config:   config,
		random:   rand.New(rand.NewPCG(config.Seed, 0)),
		conns:    make(map[roce.QPN]*conn),
		deadline: roce.Never,
		pool:     rc.NewPool(controlMemory),
	}
	d.instance = max(d.random.Uint32(), 1)
	flowKey := d.random.Uint64()
	for i := range config.Workers {
		d.workers = append(d.workers, newWorker(d, i, flowKey))
	}
	for i, c := range config.Links {
		d.links = append(d.links, newLink(d, i, c))
	}
	return d, nil
}

// Worker returns one of the Config.Workers workers.
func (d *Device) Worker(i int) *Worker { return d.workers[i] }

// Reconfigure applies new peers, allow lists, traffic classes and rates without
// disturbing the connections that are still allowed. A new Window serves later
// connections. The Seed is ignored, and any other change is an error.
func (d *Device) Reconfigure(now roce.Time, config Config) error {
	if err := config.validate(); err != nil {
		return err
	}
	old := &d.config
	same := config.Port == old.Port && config.Connections == old.Connections &&
		config.Workers == old.Workers && len(config.Links) == len(old.Links)
	for i := 0; same && i < len(old.Links); i++ {
		a, b := &old.Links[i], &config.Links[i]
		same = a.Name == b.Name && a.Datagram == b.Datagram && a.PKey == b.PKey && a.QKey == b.QKey && a.QPN == b.QPN
	}
	if !same {
		return errors.New("ipoib: this change needs a new device")
	}
	d.Control(now) // chores may come from a peer that is about to go
	d.config = config
	for i, l := range d.links {
		l.configure(now, config.Links[i])
	}
	d.Control(now)
	return nil
}

// Control does what the workers have set aside, and runs the timers that are due.
func (d *Device) Control(now roce.Time) {
	for _, w := range d.workers {
		w.doChores(now)
	}
	d.deadline = roce.Never
	for _, l := range d.links {
		l.advance(now)
		d.deadline = min(d.deadline, l.due, l.cm.Deadline())
	}
}

// Deadline returns when Control is next due. A worker may call it.
func (d *Device) Deadline() roce.Time { return d.deadline }

// Shutdown starts to disconnect from every peer. Keep turning the workers until
// [Device.Quiet], or for as long as there is time.
func (d *Device) Shutdown(now roce.Time) {
	d.stopping = true
	for _, l := range d.links {
		l.dropHeld()
		l.cm.Shutdown(now)
	}
	d.Control(now)
}

// Quiet reports whether every peer has answered a Shutdown.
func (d *Device) Quiet() bool {
	for _, l := range d.links {
		if !l.cm.Quiet() {
			return false
		}
	}
	return d.workers[0].signals.len() == 0
}

// class marks datagrams. Only a connection can answer congestion, so only its
// packets are ECN-capable.
func (d *Device) class() roce.TrafficClass { return roce.ClassOf(d.config.DSCP) }

func (d *Device) connClasses() (data, cnp roce.TrafficClass) {
	return d.class() | roce.ECT0, roce.ClassOf(d.config.CNPDSCP) | roce.ECT0
}
