package ipoib

import (
	"net/netip"

	"ipoibd/roce"
)

// EventKind says what an [Event] reports. Its value serves as the log message.
type EventKind string

// The kinds of [Event].
const (
	PeerUp           EventKind = "peer is up"
	PeerDown         EventKind = "peer is down"
	PeerRefused      EventKind = "peer refuses connected mode; using datagrams"
	Connected        EventKind = "connection established"
	Disconnected     EventKind = "connection closed"
	ConnectFailed    EventKind = "connection attempt failed"
	PathMTUChanged   EventKind = "path MTU changed"
	DuplicateAddress EventKind = "duplicate address: another host claims it"
)

// Event is something that an operator may want in the log. Fields that do not
// apply to its kind are zero.
type Event struct {
	Kind EventKind
	// Link is the interface's name, and Peer the other host's underlay address.
	Link string
	Peer netip.Addr
	// Address is the overlay address that is claimed twice.
	Address netip.Addr
	Lane    int
	MTU     int
	PathMTU roce.PathMTU
	Cause   error
}

// maxEvents is how many wait for [Device.NextEvent]. Further ones are lost.
const maxEvents = 256

// NextEvent returns the oldest event that has not been returned yet.
func (d *Device) NextEvent() (Event, bool) { return d.events.pop() }

func (p *peer) report(e Event) {
	if events := &p.link.device.events; events.len() < maxEvents {
		e.Link, e.Peer = p.link.config.Name, p.key.Remote.Addr()
		events.push(e)
	}
}
