// Package ipoib is an IP link over RoCEv2: IPoIB in connected mode (RFC 4755)
// and datagram mode (RFC 4391). It owns address resolution, neighbours, peers,
// MTUs and multicast, and joins cm's connections to rc's queue pairs.
//
// A [Device] is the control plane, and its [Worker]s are the data plane:
//
//	TUN ─ Buffer, Send ─► neighbour ─► lane ─► rc.QP ─ Transmit ─► UDP
//	TUN ◄─ NextPacket ─────────────────────── rc.QP ◄─ Receive ── UDP
//	                  │ anything else is set aside │
//	                  └────► Device.Control ◄──────┘  ARP, ND, CM, datagrams
//
// A worker changes only its own queue pairs and reads the rest, so workers may
// run in parallel. A Device method may touch anything: no worker may be inside
// a call while one runs. One turn of a worker is:
//
//	w.Receive(now, train)         // for each train
//	w.NextPacket()                // until there is none
//	w.Send(now, link, n)          // for each packet read into w.Buffer()
//	w.Advance(now)
//	device.Control(now)           // if w.NeedsControl, or device.Deadline has passed
//	w.Transmit(now, batch)
//
// It may then sleep until there is input or a deadline passes, unless
// w.Pending. A Device method can leave any worker pending.
//
// The package does no I/O, starts no goroutine, takes no lock and reads no
// clock. It may import roce, rc, cm and internal/frame.
package ipoib
