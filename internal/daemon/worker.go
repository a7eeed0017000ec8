package daemon

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/engine"
	"ipoibd/internal/underlay"
	"ipoibd/ipoib"
	"ipoibd/roce"
	"ipoibd/tun"
)

// The budgets of one turn. They keep any one source from starving the rest,
// and are large enough that a bulk flow needs few wake-ups.
const (
	receiveTrains = 32 // from each socket
	readPackets   = 64 // from each TUN
	readBytes     = 1 << 20
	batchTrains   = 128
	batchBytes    = 1100 << 10
)

// A worker moves packets between the kernel and one ipoib.Worker.
type worker struct {
	plane *plane
	id    int
	core  *ipoib.Worker
	loop  *engine.Loop
	turns atomic.Uint64

	queues      []queue // by link
	version     int     // of the plane's sockets, as the loop has them
	unsegmented bool

	wakeAt roce.Time // when its present sleep ends
}

// A queue is a worker's handle on one TUN.
type queue struct {
	*tun.Queue
	watch engine.Watch
}

func newWorker(p *plane, id, workers int, ifaces []*iface) (*worker, error) {
	loop, err := engine.New(engine.Options{ReceiveTrains: receiveTrains, BatchTrains: batchTrains, BatchBytes: batchBytes, KeepProcessor: true})
	if err != nil {
		return nil, err
	}
	w := &worker{plane: p, id: id, core: p.device.Worker(id), loop: loop, version: -1}
	for link, i := range ifaces {
		q := i.queueOf(id, workers, link)
		w.queues = append(w.queues, queue{q, loop.Watch(q.Fd())})
	}
	return w, nil
}

func (w *worker) run() {
	for {
		sleep, ok := w.turn()
		if !ok {
			return
		}
		w.turns.Add(1)
		w.loop.Wait(sleep)
	}
}

// turn does what the last wait found to do, and returns how long to sleep.
//
// The order lets a packet, the kernel's reply to it and our acknowledgement all
// pass in one turn, and the last two leave in one system call.
func (w *worker) turn() (sleep time.Duration, ok bool) {
	p := w.plane
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.stopped {
		return 0, false
	}
	if w.version != p.version {
		w.version = p.version
		w.loop.Attach(p.endpoints, w.id)
	}

	now := p.now()
	w.receive(now)
	w.writeTUN()
	w.readTUN(now)
	now = p.now()
	w.core.Advance(now)
	if w.core.NeedsControl() || w.id == 0 && now >= p.deadline {
		w.control()
		if p.stopped || w.version != p.version {
			return 0, !p.stopped
		}
		w.writeTUN()
		now = p.now()
	}
	w.wakeAt = w.transmit(now)
	if w.wakeAt <= now {
		return 0, true
	}
	return w.wakeAt.Sub(p.now()), true
}

func (w *worker) receive(now roce.Time) {
	for trains := w.loop.Receive(); len(trains) > 0; trains = w.loop.Receive() {
		for j := range trains {
			w.core.Receive(now, &trains[j])
			w.writeTUN()
		}
	}
}

func (w *worker) writeTUN() {
	for link, packet, ok := w.core.NextPacket(); ok; link, packet, ok = w.core.NextPacket() {
		if _, err := w.queues[link].Write(packet); err != nil {
			w.core.CountDrop(link, ipoib.DropTUNWrite, 1)
		}
		// The kernel often answers within the write.
		w.loop.Expect(w.queues[link].watch)
	}
}

func (w *worker) readTUN(now roce.Time) {
	for link, q := range w.queues {
		if !w.loop.Ready(q.watch) {
			continue
		}
		for packets, bytes := 0, 0; packets < readPackets && bytes < readBytes; packets++ {
			buffer := w.core.Buffer()
			n, err := q.Read(buffer)
			if err != nil {
				if errors.Is(err, tun.ErrDeleted) {
					w.loop.Forget(q.watch) // or it would poll ready until the supervisor notices
				} else if errors.Is(err, io.ErrShortBuffer) { // someone has set an MTU above ipoib.MaxMTU
					w.core.CountDrop(link, ipoib.DropTooBig, 1)
				}
				break
			}
			bytes += n
			if len(w.plane.routed) > 0 && w.plane.isOwn(buffer[:n]) {
				w.core.CountDrop(link, ipoib.DropUnderlayRoute, 1)
				continue
			}
			w.core.Send(now, link, n)
		}
	}
}

// isOwn recognises a RoCEv2 packet of ours that has been routed into the
// tunnel, as can happen when its socket is bound to no device.
func (p *plane) isOwn(packet []byte) bool {
	var source netip.Addr
	var udp []byte
	switch {
	case len(packet) < 48:
		return false
	case packet[0] == 0x45 && packet[9] == unix.IPPROTO_UDP:
		source, udp = netip.AddrFrom4([4]byte(packet[12:])), packet[20:]
	case packet[0]>>4 == 6 && packet[6] == unix.IPPROTO_UDP:
		source, udp = netip.AddrFrom16([16]byte(packet[8:])), packet[40:]
	default:
		return false
	}
	return binary.BigEndian.Uint16(udp[2:]) == p.port && slices.Contains(p.routed, source)
}

// control runs the control plane, for which it trades its share of the lock
// for the whole.
func (w *worker) control() {
	p := w.plane
	p.mu.RUnlock()
	p.mu.Lock()
	if !p.stopped {
		p.device.Control(p.now())
		p.settle(w)
	}
	p.mu.Unlock()
	p.mu.RLock()
}

// transmit fills and sends one batch, and returns when to take the next turn.
// While the kernel has no room for the last batch it fills no other: the queue
// pairs then feel the back-pressure, and shed their own load.
func (w *worker) transmit(now roce.Time) (next roce.Time) {
	p, batch := w.plane, w.loop.Batch()
	if !w.unsegmented && p.unsegmented.Load() {
		w.unsegmented = true
		batch.Unsegment()
	}
	more := w.loop.Blocked() || w.core.Transmit(now, batch)
	if trains := batch.Trains(); len(trains) > 0 {
		index := trains[0].Path.Index
		if result := w.loop.Flush(now); result != (underlay.Result{}) {
			w.account(index, result)
		}
	}
	if !w.loop.Blocked() && (more || w.core.Pending()) {
		return now
	}
	return w.loop.NextTurn(now, w.deadline())
}

// account counts a batch's drops for the link of its first train.
func (w *worker) account(index roce.GIDIndex, r underlay.Result) {
	p, link := w.plane, 0
	if int(index) < len(p.accounts) {
		link = p.accounts[index].link
	}
	w.core.CountDrop(link, ipoib.DropUnderlayMTU, uint64(r.TooBig))
	w.core.CountDrop(link, ipoib.DropUnderlayRoute, uint64(r.Unreachable))
	w.core.CountDrop(link, ipoib.DropUnderlayStalled, uint64(r.Stalled))
	w.core.CountDrop(link, ipoib.DropUnderlayError, uint64(r.Failed))
	if r.Refused != 0 && !p.unsegmented.Swap(true) {
		p.journal.event(ipoib.Event{Kind: segmentationRefused, Cause: r.Refused})
	}
}

// deadline returns the worker's next timer. The first worker also keeps the device's.
func (w *worker) deadline() roce.Time {
	if w.id == 0 {
		return min(w.core.Deadline(), w.plane.deadline)
	}
	return w.core.Deadline()
}
