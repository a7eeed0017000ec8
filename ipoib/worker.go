package ipoib

import (
	"ipoibd/internal/frame"
	"ipoibd/rc"
	"ipoibd/roce"
)

// Worker is the data path of some of a device's connections. It allocates
// nothing per packet, and is not safe for concurrent use.
type Worker struct {
	device  *Device
	index   int
	pool    *rc.Pool
	tallies []tally // by link

	// From the network.
	reader     roce.Reader
	packet     roce.Packet
	deliveries fifo[delivery]
	delivered  delivery // lent to the caller

	// From the TUN.
	buffer *rc.Message
	flows  frame.Flows

	// To the network. Only the first worker has datagrams.
	signals, datagrams fifo[datagram]
	round              fifo[*conn]
	timers             timerHeap

	chores fifo[chore]
	// diverting says that a packet from the TUN is among the chores, so that
	// later ones must queue behind it.
	diverting bool
}

func newWorker(d *Device, index int, flowKey uint64) *Worker {
	w := &Worker{
		device:  d,
		index:   index,
		pool:    rc.NewPool(max(workerMemory/d.config.Workers, minWorkerMemory)),
		tallies: make([]tally, len(d.config.Links)),
		flows:   frame.Flows{Key: flowKey},
	}
	w.buffer = w.pool.Get(rc.MaxMessage)
	return w
}

// NeedsControl reports whether w has set something aside for [Device.Control].
func (w *Worker) NeedsControl() bool { return w.chores.len() > 0 }

// Pending reports whether w has work without further input.
func (w *Worker) Pending() bool {
	return w.NeedsControl() || w.deliveries.len() > 0 || w.hasOutput()
}

func (w *Worker) hasOutput() bool { return w.round.len()+w.signals.len()+w.datagrams.len() > 0 }
