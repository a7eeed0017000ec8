package cm

import (
	"time"

	"ipoibd/internal/sched/limit"
	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/mad"
	"ipoibd/roce"
)

// Config describes the local end of a link.
type Config struct {
	// Overload learns how long handshakes take, and delays resends. It may be shared with the
	// link's other protocols. If it is nil, the engine has one of its own.
	Overload *overload.Detector
	// QPN is the link's UD QPN, which its service IDs contain.
	QPN  roce.QPN
	PKey roce.PKey
	// ReceiveMTU is the largest message that this end accepts. It is the IP MTU plus 4.
	ReceiveMTU int
	// Slots is how many connections to keep to each peer, from 1 to 16.
	Slots int
	// Datagram turns connected mode off: nothing is dialed and no service ID is served.
	Datagram bool
	// Class goes into each REQ, for peers that mark their packets with it.
	Class roce.TrafficClass
	// QPNPrefix becomes the top six bits of every connection's QPN, so that two
	// links never choose the same QPN.
	QPNPrefix uint8
	// Workers is the number of workers to spread connections over. The low four bits
	// of a QPN select its worker. Peers are assigned to workers round-robin, and each
	// further slot of a peer goes to the next worker.
	Workers int
	// Instance must be random, and new at each start.
	Instance uint32
	// Window is how many bytes a connection can receive in flight.
	Window int
	// Features are offered to each peer that speaks the extension.
	Features Features
	// Seed must be new at each start. It decides IDs, QPNs, PSNs and jitter.
	Seed uint64
}

// These are the parameters that our REQs and REPs carry.
const (
	// With 268 ms, a handshake completes within seconds even under heavy loss. Linux
	// gets twice that, because it counts a repeated REQ as an error.
	cmTimeout      mad.Timeout = 16
	linuxCMTimeout mad.Timeout = 17
	cmRetries                  = 15
	// An ACK timeout of 268 ms suits a slow peer of another stack. Two ipoibds use
	// the measured round-trip time instead.
	ackTimeout mad.Timeout = 16
	ackDelay   mad.Timeout = 15
	rcRetries              = 7
	hopLimit               = 64
)

// The parameters that a peer asks for are clamped to these ranges.
const (
	minCMTimeout, maxCMTimeout   mad.Timeout = 14, 18 // 67 ms to 1.07 s
	minAckTimeout, maxAckTimeout mad.Timeout = 12, 20 // 17 ms to 4.3 s
	maxServiceTimeout            mad.Timeout = 24     // 69 s, which RDMA-CM asks for
	// minReceiveMTU is IPv4's minimum MTU plus the IPoIB header.
	minReceiveMTU = 68 + 4
)

const (
	// timeWait is longer than a REQ can be resent for.
	timeWait               = 5 * time.Second
	minBackoff, maxBackoff = 16 * time.Millisecond, time.Second
	// refillDelay is how long we leave a slot empty when the peer is expected to fill
	// it. Waiting avoids a crossing.
	refillDelay = 600 * time.Millisecond
	// refusalTime is how long REJ 28 (consumer reject) must keep coming before it is
	// taken as a refusal rather than a lost crossing.
	refusalTime                          = 3 * time.Second
	minRefusedBackoff, maxRefusedBackoff = 4 * time.Second, 64 * time.Second
)

// These bound the engine's memory. The limits per slot count over all peers, and
// leave most of a slot's 16,384 QPNs for established connections.
const (
	maxPeers = 8192
	// A peer without the extension may have this many established connections, and
	// as many half-open ones.
	maxConnsWithoutExtension = 4
	// Once a slot has busySlotHalfOpen half-open connections, each peer may have only one.
	busySlotHalfOpen    = 2048
	maxClosingPerPeer   = 64
	maxClosingPerSlot   = 4096
	maxTimeWaitsPerPeer = 512
	maxTimeWaitsPerSlot = 4096
	maxQueuedMADs       = 32768
)

// These limit the messages that belong to no connection, such as new REQs.
var (
	peerRate = limit.Rate{PerSecond: 1000, Burst: 2000}
	// guaranteedRate lets a peer open all its slots four times, whatever other peers send.
	guaranteedRate = limit.Rate{PerSecond: 16, Burst: 4 * mad.MaxSlots}
	sharedRate     = limit.Rate{PerSecond: 20000, Burst: 40000}
)
