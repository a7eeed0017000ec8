package path

import (
	"time"

	"ipoibd/roce"
)

// Probe is a request that the peer will answer: a hello, or ARP or ND for another stack.
type Probe struct {
	Kind ProbeKind
	// Size is the length to pad the frame to, or 0 for no padding.
	Size roce.PathMTU
}

// ProbeKind says what a probe tests, and so how it must be sent.
type ProbeKind uint8

const (
	// Keepalive tests that the peer is reachable. It is sent from the source port of IP datagrams,
	// because no other traffic may be testing that port.
	Keepalive ProbeKind = iota
	// KeepaliveRetry follows an unanswered Keepalive. It is sent in every form that
	// the peer might answer.
	KeepaliveRetry
	// OverloadRetry is a KeepaliveRetry for a peer whose reply is probably just late. One form is enough.
	OverloadRetry
	// PortProbe tests the source port of IP datagrams, and is sent from there.
	PortProbe
	// TrainProbe is sent as the second packet of a train.
	TrainProbe
	// SingleProbe is sent by itself, for comparison with a TrainProbe.
	SingleProbe
	// MTUProbe is padded to the path MTU under test. With Size 0 it is the unpadded probe that is sent
	// for comparison.
	MTUProbe
)

// A hello has no field for an ID, but its reply states the length of the request. So each kind of
// probe that needs its own reply has its own length. An unpadded hello never has one of these
// lengths, because it is 76 bytes, plus 5 for each IPv4 address and 17 for each IPv6 address that
// it lists.
const (
	// A live path's Keepalive has this length, but its retries do not. Its reply therefore gives
	// the round trip, and a loss is not mistaken for a slow peer (Karn's rule).
	timedProbeSize  = 88
	singleProbeSize = 100
	portProbeSize   = 112
	trainProbeSize  = 124
)

// UnknownSize stands for the length of the request in a reply that does not state
// it, as ARP and ND replies of other stacks do not. Such a reply counts for whichever
// MTU or train probe is outstanding.
const UnknownSize = -1

// replyTimeout, plus two round trips, is how long MTU and train probes wait for a reply.
const replyTimeout = 120 * time.Millisecond

// ReceiveReply handles the peer's reply to a request of the given length.
func (p *Path) ReceiveReply(now roce.Time, size int) {
	p.ConfirmReachable(now)
	switch size {
	case timedProbeSize:
		p.measureRoundTrip(now)
	case portProbeSize:
		p.ports.answered(now)
	case trainProbeSize:
		p.trains.trainAnswered(now)
	case singleProbeSize:
		p.trains.singleAnswered(now)
	case UnknownSize:
		p.trains.outstandingAnswered(now)
	}
	// Any reply tells the MTU search that packets of its size get through.
	if size != UnknownSize {
		size += p.local.Overhead
	}
	before := p.MTU()
	cause := p.mtu.answered(now, size)
	p.reportMTUChange(before, cause)
}

func (p *Path) measureRoundTrip(now roce.Time) {
	if p.keepaliveSent != 0 {
		p.out.overload.Measured(now, p.key.Remote, now.Sub(p.keepaliveSent))
		p.keepaliveSent = 0
	}
}
