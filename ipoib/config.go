package ipoib

import (
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"

	"ipoibd/internal/frame"
	"ipoibd/rc"
	"ipoibd/roce"
)

const (
	// MaxMTU is the largest IP MTU, and the default in connected mode.
	MaxMTU = 65520
	minMTU = 68

	maxLinks = 30 // each takes a QPN prefix
	maxLanes = 16 // a lane takes four bits of the QPN
)

// Config describes a [Device].
type Config struct {
	// Port is the UDP port of every host on the link.
	Port uint16
	// Connections is how many to keep to each peer, from 1 to 16. Connection i
	// belongs to worker i modulo Workers, which is at most Connections.
	Connections, Workers int
	DSCP, CNPDSCP        uint8
	MaxRate              rc.Rate
	DCQCN                rc.DCQCN
	// Window is how many payload bytes one worker's socket can hold. It bounds
	// what a peer is allowed to have in flight. Zero means no bound.
	Window int
	// Seed decides every random choice. It must differ from one start to the
	// next: peers recognise a restart by it.
	Seed  uint64
	Links []LinkConfig
}

// LinkConfig describes one IPoIB interface.
type LinkConfig struct {
	Name string
	// Datagram turns connected mode off.
	Datagram bool
	PKey     roce.PKey
	QKey     roce.QKey
	// QPN is that of the UD queue pair. Zero means one derived from Name and PKey.
	QPN roce.QPN

	// Peers and Allow are the underlay sources that are let in. Peers may
	// include this host.
	Peers []netip.Addr
	Allow []netip.Prefix
	// Discover says that there is no peer list: the underlay's own subnet is
	// let in, and broadcasts go to a multicast group.
	Discover bool
	// Group carries broadcasts in place of the default group, or of a copy to each peer.
	Group netip.Addr
}

// GroupFor returns the multicast group that the link uses on a local underlay
// address, and that the caller must join there.
func (c *LinkConfig) GroupFor(local netip.Addr) (group netip.Addr, ok bool) {
	if c.Group.IsValid() {
		return c.Group, c.Group.Is4() == local.Is4()
	}
	high, low := byte(c.PKey.Partition()>>8), byte(c.PKey)
	if local.Is4() {
		return netip.AddrFrom4([4]byte{239, 192, high, low}), c.Discover
	}
	// RFC 4391's broadcast GID.
	return netip.AddrFrom16([16]byte{0xff, 0x12, 0x40, 0x1b, 0x80 | high, low, 12: 0xff, 0xff, 0xff, 0xff}), c.Discover
}

// UDQPN returns the QPN that the link will have: QPN, or else its default.
func (c *LinkConfig) UDQPN() roce.QPN {
	if c.QPN != 0 {
		return c.QPN
	}
	h := fnv.New32a()
	fmt.Fprint(h, c.Name, c.PKey.Partition())
	// Within 16 bits: Wireshark takes a service ID with bit 16 set for SDP's.
	return roce.QPN(h.Sum32()&0xffff | 0x40)
}

// DatagramMTU returns the default IP MTU in datagram mode on an underlay of this MTU.
func DatagramMTU(linkMTU int) int {
	return max(int(roce.PathMTUFor(linkMTU))-frame.HeaderLen, frame.MinIPv6MTU)
}

func (c *Config) validate() error {
	switch {
	case c.Port == 0:
		return errors.New("ipoib: no UDP port")
	case c.Workers < 1 || c.Workers > c.Connections || c.Connections > maxLanes:
		return fmt.Errorf("ipoib: %d workers and %d connections: want 1 <= workers <= connections <= %d", c.Workers, c.Connections, maxLanes)
	case len(c.Links) < 1 || len(c.Links) > maxLinks:
		return fmt.Errorf("ipoib: %d links: want 1 to %d", len(c.Links), maxLinks)
	}
	for _, l := range c.Links {
		if !l.PKey.Valid() {
			return fmt.Errorf("ipoib: %s: P_Key %v names no partition", l.Name, l.PKey)
		}
		if !isUnicastQPN(l.UDQPN()) {
			return fmt.Errorf("ipoib: %s: QPN %#x is reserved", l.Name, uint32(l.QPN))
		}
	}
	return nil
}

func isUnicastQPN(q roce.QPN) bool { return q > roce.QP1 && q < roce.MulticastQPN }

// GIDEntry is one row of the GID table: an underlay address on a device.
type GIDEntry struct {
	Index roce.GIDIndex
	// Address is the address with the length of its subnet.
	Address netip.Prefix
	Device  string
	// VLAN is the device's 802.1Q ID, or 0.
	VLAN uint16
	// MTU is the device's.
	MTU int
	// Ports are the UDP source ports, one for each connection to a peer.
	Ports []uint16
	// Links are the indexes in Config.Links of the links that use this address.
	Links []int
}

// Interface is the state of a link's kernel interface.
type Interface struct {
	Up        bool
	MTU       int
	Addresses []netip.Prefix
	Routes    []Route
}

// Route leads to Prefix through Gateway, or directly if that is the zero Addr.
type Route struct {
	Prefix  netip.Prefix
	Gateway netip.Addr
}
