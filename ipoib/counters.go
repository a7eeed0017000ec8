package ipoib

import (
	"errors"

	"ipoibd/cm"
	"ipoibd/rc"
	"ipoibd/roce"
)

// DropReason says why a packet was dropped.
type DropReason uint8

// The drops that happen outside this package, for [Worker.CountDrop].
const (
	DropSocketFull      DropReason = iota // the kernel had no room for a received datagram
	DropTUNWrite                          // the TUN refused a packet
	DropUnderlayMTU                       // a packet was larger than the underlay's MTU
	DropUnderlayRoute                     // the underlay had no route, address or device
	DropUnderlayStalled                   // the underlay took nothing for too long
	DropUnderlayError                     // a send failed in any other way
	DropTooBig                            // a packet from the TUN was larger than the link can carry

	dropMalformed
	dropICRC
	dropNotAllowed
	dropUnknownQP
	dropWrongPath
	dropPKey
	dropQKey
	dropOpcode
	dropSequence
	dropInvalidRequest
	dropBadMAD
	dropUnknownConnection
	dropCMLimit
	dropBadFrame
	dropSpoofed
	dropTableFull
	dropInputDown
	dropInputFull

	dropBadPacket
	dropNoGID
	dropUnresolved
	dropNoConnection
	dropHoldFull
	dropOutputFull
	dropQueueFull
	dropQueueDelay
	dropClosed

	dropReasons
)

const (
	receive  = "receive"
	transmit = "transmit"
)

var dropNames = [dropReasons]Drop{
	DropSocketFull:      {Direction: receive, Reason: "socket_full"},
	DropTUNWrite:        {Direction: receive, Reason: "tun_write"},
	DropUnderlayMTU:     {Direction: transmit, Reason: "underlay_mtu"},
	DropUnderlayRoute:   {Direction: transmit, Reason: "underlay_unreachable"},
	DropUnderlayStalled: {Direction: transmit, Reason: "underlay_stalled"},
	DropUnderlayError:   {Direction: transmit, Reason: "underlay_error"},
	DropTooBig:          {Direction: transmit, Reason: "too_big"},

	dropMalformed:         {Direction: receive, Reason: "malformed"},
	dropICRC:              {Direction: receive, Reason: "icrc"},
	dropNotAllowed:        {Direction: receive, Reason: "not_allowed"},
	dropUnknownQP:         {Direction: receive, Reason: "unknown_qp"},
	dropWrongPath:         {Direction: receive, Reason: "wrong_path"},
	dropPKey:              {Direction: receive, Reason: "pkey_violation"},
	dropQKey:              {Direction: receive, Reason: "qkey_violation"},
	dropOpcode:            {Direction: receive, Reason: "unexpected_opcode"},
	dropSequence:          {Direction: receive, Reason: "out_of_sequence"},
	dropInvalidRequest:    {Direction: receive, Reason: "invalid_request"},
	dropBadMAD:            {Direction: receive, Reason: "bad_mad"},
	dropUnknownConnection: {Direction: receive, Reason: "unknown_connection"},
	dropCMLimit:           {Direction: receive, Reason: "cm_limit"},
	dropBadFrame:          {Direction: receive, Reason: "bad_frame"},
	dropSpoofed:           {Direction: receive, Reason: "gid_mismatch"},
	dropTableFull:         {Direction: receive, Reason: "table_full"},
	dropInputDown:         {Direction: receive, Reason: "interface_down"},
	dropInputFull:         {Direction: receive, Reason: "no_buffer"},

	dropBadPacket:    {Direction: transmit, Reason: "malformed"},
	dropNoGID:        {Direction: transmit, Reason: "link_down"},
	dropUnresolved:   {Direction: transmit, Reason: "unresolved"},
	dropNoConnection: {Direction: transmit, Reason: "no_connection"},
	dropHoldFull:     {Direction: transmit, Reason: "hold_full"},
	dropOutputFull:   {Direction: transmit, Reason: "no_buffer"},
	dropQueueFull:    {Direction: transmit, Reason: "queue_full"},
	dropQueueDelay:   {Direction: transmit, Reason: "queue_delay"},
	dropClosed:       {Direction: transmit, Reason: "connection_closed"},
}

// reasonFor names the drop that a lower layer's error stands for.
func reasonFor(err error, otherwise DropReason) DropReason {
	for _, known := range dropErrors {
		if errors.Is(err, known.err) {
			return known.reason
		}
	}
	return otherwise
}

var dropErrors = []struct {
	err    error
	reason DropReason
}{
	{rc.ErrSequence, dropSequence},
	{roce.ErrICRC, dropICRC},
	{roce.ErrPKey, dropPKey},
	{roce.ErrQKey, dropQKey},
	{rc.ErrOpcode, dropOpcode},
	{rc.ErrNotReady, dropInputFull},
	{rc.ErrClosed, dropUnknownQP},
	{cm.ErrUnknown, dropUnknownConnection},
	{cm.ErrSource, dropSpoofed},
	{cm.ErrRate, dropCMLimit},
	{cm.ErrLimit, dropCMLimit},
}

// Counters count what one interface has done since the start. A packet that
// belongs to no interface counts for the first one on the address it came to.
type Counters struct {
	Port PortCounters `json:"port"`
	RC   rc.Counters  `json:"rc"`
	CM   cm.Counters  `json:"cm"`
	// Drops lists every reason, in a fixed order. It includes those that RC counts too.
	Drops []Drop `json:"drops"`
}

// PortCounters count RoCEv2 packets, and their bytes from the BTH to the ICRC.
type PortCounters struct {
	PacketsReceived    uint64 `json:"packets_received"`
	PacketsTransmitted uint64 `json:"packets_transmitted"`
	BytesReceived      uint64 `json:"bytes_received"`
	BytesTransmitted   uint64 `json:"bytes_transmitted"`
	ICRCErrors         uint64 `json:"icrc_errors"`
}

// Drop counts the packets dropped for one reason.
type Drop struct {
	// Direction is "receive" or "transmit".
	Direction string `json:"direction"`
	Reason    string `json:"reason"`
	Packets   uint64 `json:"packets"`
}

// tally is one worker's share of one link's counters.
type tally struct {
	port  PortCounters
	rc    rc.Counters
	drops [dropReasons]uint64
}

func (t *tally) received(p *roce.Packet) {
	t.port.PacketsReceived++
	t.port.BytesReceived += uint64(p.Len())
}

func (t *tally) transmitted(packets, bytes int) {
	t.port.PacketsTransmitted += uint64(packets)
	t.port.BytesTransmitted += uint64(bytes)
}

// CountDrop counts n packets of a link that the caller has dropped.
func (w *Worker) CountDrop(link int, reason DropReason, n uint64) {
	w.tallies[link].drops[reason] += n
}

// drop counts for the control plane, which borrows the first worker's tally.
func (l *link) drop(reason DropReason) { l.device.workers[0].CountDrop(l.index, reason, 1) }

func (l *link) counters() Counters {
	all := dropNames
	c := Counters{CM: l.cm.Counters(), Drops: all[:]}
	for _, w := range l.device.workers {
		t := &w.tallies[l.index]
		c.RC.Add(&t.rc)
		c.Port.PacketsReceived += t.port.PacketsReceived
		c.Port.PacketsTransmitted += t.port.PacketsTransmitted
		c.Port.BytesReceived += t.port.BytesReceived
		c.Port.BytesTransmitted += t.port.BytesTransmitted
		for reason, n := range t.drops {
			all[reason].Packets += n
		}
	}
	c.Port.ICRCErrors = all[dropICRC].Packets
	all[dropQueueFull].Packets += c.RC.DroppedQueueFull
	all[dropQueueDelay].Packets += c.RC.DroppedQueueDelay
	all[dropClosed].Packets += c.RC.DroppedClosed
	all[dropInputFull].Packets += c.RC.DroppedNoBuffer
	return c
}
