package sim

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/wire/mad"
	"ipoibd/internal/wire/offload"
	"ipoibd/ipoib"
	"ipoibd/rc"
	"ipoibd/roce"
)

// Every ipoibd uses these source ports.
const (
	controlPort uint16 = 0xc100 + iota
	datagramPort
	silentPort
	firstSlotPort  uint16 = 0xc000
	firstSparePort uint16 = 0xc200
)

// The slots are checked at each new connection only if the host has at most maxChecked
// peers, because the check reads the status of all of them.
const maxChecked = 64

// daemon drives an [ipoib.Device] as ipoibd does.
type daemon struct {
	host    *host
	device  *ipoib.Device
	workers []*ipoib.Worker
}

func newDaemon(h *host) *daemon {
	s := h.sim
	link := ipoib.LinkConfig{Name: "ib0", Datagram: h.datagram, PKey: roce.DefaultPKey, QKey: qkey, QPN: h.qpn, Group: h.group}
	if h.hostsFile {
		link.Members = h.members()
	} else {
		link.Peers = h.peers
		link.Discover = len(h.peers) == 0
	}
	device, err := ipoib.NewDevice(s.now, ipoib.Config{
		Port: roce.Port, Connections: h.slots, Workers: h.workers, Window: h.window, Seed: s.random.Uint64(),
		CNPDSCP: 48, DCQCN: rc.DefaultDCQCN(),
		Links: []ipoib.LinkConfig{link},
	})
	if err != nil {
		panic(err) // The scenario has made an invalid configuration.
	}
	d := &daemon{host: h, device: device}
	d.loadKeys()
	gid := ipoib.GIDEntry{Address: netip.PrefixFrom(h.underlay, 24), Device: "eth0", MTU: h.linkMTU, Links: []int{0}}
	for slot := range uint16(mad.MaxSlots) {
		gid.Ports = append(gid.Ports, firstSlotPort+slot)
	}
	if h.limits == nil || !h.limits.oneSocket {
		gid.ControlPort, gid.DatagramPort, gid.SilentPort = controlPort, datagramPort, silentPort
		for n := range uint16(48) {
			gid.SparePorts = append(gid.SparePorts, firstSparePort+n)
		}
	}
	device.SetGIDs(s.now, []ipoib.GIDEntry{gid})
	d.configureAddress()
	for i := range h.workers {
		w := device.Worker(i)
		w.SetRouter(0, router{h})
		d.workers = append(d.workers, w)
	}
	return d
}

// configureAddress puts the overlay address on the interface. If the host detects
// conflicts, that waits until the device has probed for another holder.
func (d *daemon) configureAddress() {
	h := d.host
	s := h.sim
	overlay := []netip.Prefix{netip.PrefixFrom(h.overlay, 16)}
	if !h.detectsConflicts {
		d.device.SetInterface(s.now, 0, ipoib.Interface{Up: true, MTU: h.mtu, Addresses: overlay})
		return
	}
	state := ipoib.Interface{Up: true, MTU: h.mtu, Configured: overlay}
	d.device.SetInterface(s.now, 0, state)
	var poll func()
	poll = func() {
		if d.device.Probing() {
			s.after(5*time.Millisecond, poll)
			return
		}
		linkLocal, _ := d.device.LinkLocal(0)
		state.Addresses = []netip.Prefix{overlay[0], linkLocal}
		d.device.SetInterface(s.now, 0, state)
		h.wake(s.now)
	}
	poll()
}

// receive gives a train to the worker that its first QPN names. Sometimes it picks
// another, as the kernel in effect does for a train with packets of several connections.
func (d *daemon) receive(t *roce.Train) {
	s := d.host.sim
	w := d.workers[mad.QPNWorker(destQPNOf(t.Data), len(d.workers))]
	if s.chance(s.fabric.missteer) {
		w = pick(s, d.workers...)
	}
	if d.host.encryption != off { // Decryption is in place, and other hosts may get the same train.
		t = &roce.Train{Path: t.Path, Data: slices.Clone(t.Data), Segment: t.Segment}
	}
	w.Receive(s.now, t)
	d.writeTUN(w)
}

// writeTUN delivers the packets that w has received.
func (d *daemon) writeTUN(w *ipoib.Worker) {
	for {
		_, packet, work, ok := w.NextPacket()
		if !ok {
			return
		}
		d.host.sim.deliverOffloaded(d.host, packet, work)
	}
}

func (d *daemon) write(flow int, packet []byte, work offload.Work) {
	w := d.workers[flow%len(d.workers)]
	n := copy(w.Buffer(), packet)
	w.Send(d.host.sim.now, 0, w.Buffer()[:n], work)
}

func (d *daemon) turn() roce.Time {
	s := d.host.sim
	for _, w := range d.workers {
		w.Advance(s.now)
		if w.NeedsControl() || d.device.Deadline() <= s.now {
			d.device.Control(s.now)
		}
		d.writeTUN(w)
		w.Transmit(s.now, s.batch)
		d.host.flush()
	}
	d.readEvents()
	next := d.device.Deadline()
	for _, w := range d.workers {
		if w.Pending() {
			return s.now
		}
		next = min(next, w.Deadline())
	}
	return next
}

func (d *daemon) readEvents() {
	s := d.host.sim
	for {
		e, ok := d.device.NextEvent()
		if !ok {
			return
		}
		if s.trace != nil {
			s.logf("%v: %s: %v slot %d, path MTU %d, cause %v", d.host, e.Kind, e.Peer, e.Slot, e.PathMTU, e.Cause)
		}
		// A connection is established only with this event, so no other time needs a check.
		if e.Kind == ipoib.Connected && len(d.host.peers) <= maxChecked {
			s.checkSlots(d.host, s.fabric.byGID[roce.GIDOf(e.Peer)])
		}
	}
}

func (d *daemon) status() ipoib.Status {
	var reports []ipoib.Report
	for _, w := range d.workers {
		reports = append(reports, w.Report())
	}
	return d.device.Status(d.host.sim.now, reports)
}

func (d *daemon) connections(peer *host) (ends []connEnd) {
	for _, p := range d.status().Interfaces[0].Peers {
		if p.Address != peer.underlay {
			continue
		}
		for _, c := range p.Connections {
			ends = append(ends, connEnd{
				slot: c.Slot, local: c.LocalQPN, remote: c.RemoteQPN, mtu: c.MTU, pathMTU: c.PathMTU,
				established: c.State == "established",
			})
		}
	}
	return ends
}

func (d *daemon) shutDown() { d.device.Shutdown(d.host.sim.now) }

// crash checks for leaks. It shuts the device down without letting its packets reach
// the fabric, after which no buffer may be in use.
func (d *daemon) crash() {
	s := d.host.sim
	d.device.Shutdown(s.now)
	for slices.ContainsFunc(d.workers, (*ipoib.Worker).Pending) {
		d.device.Control(s.now)
		for _, w := range d.workers {
			w.Transmit(s.now, s.batch)
			s.batch.Reset()
			for more := true; more; {
				_, _, _, more = w.NextPacket()
			}
		}
	}
	status := d.status()
	if status.BufferBytes != 0 {
		s.failf("%w: %d bytes on %v", errLeak, status.BufferBytes, d.host)
	}
	s.stats.addCounters(&status.Interfaces[0].Counters)
}
