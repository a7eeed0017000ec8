// Package ipoib is an IP link over RoCEv2: IPoIB in connected mode (RFC 4755)
// and datagram mode (RFC 4391). It wires together parts that know nothing of
// each other:
//
//	control plane    neigh     which host has an overlay address
//	(Device)         host      who the hosts are, and their connections (cm)
//	                 path      whether each way to a host works, and its MTU
//	                     ▲ notes      ▼ mail
//	data plane       forward   moves every IP packet (rc)
//	(Workers)
//
// Workers share nothing, so they may run in parallel, and any [Device] method but
// Status may run beside them. One turn of a worker is:
//
//	w.Receive(now, train)         // for each train
//	w.NextPacket()                // until there is none
//	w.Send(now, link, n)          // for each packet read into w.Buffer()
//	w.Advance(now)
//	device.Control(now)           // if w.NeedsControl, or device.Deadline has passed
//	w.Transmit(now, batch)
//
// It may then sleep until there is input or a deadline passes, unless
// w.Pending. A Device method or another worker can leave it pending: see
// [Worker.OnWake].
//
// The package does no I/O, starts no goroutine and reads no clock. It may import
// roce, rc, cm, frame, mad, qpn, secure and the packages under it.
package ipoib
