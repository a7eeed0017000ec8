package ipoib

import (
	"errors"
	"time"

	"ipoibd/roce"
)

// Linux rejects every REQ while its interface is down. Falling back to datagrams
// would not help then, and the kernel would keep their MTU for ten minutes. So a
// refusal counts only once the peer has also answered a datagram.

const refusalWait = time.Second

var errPeerInterfaceDown = errors.New("peer rejects connections and ignores datagrams: its interface may be down")

// pendingRefusal waits for that answer. Its zero value waits for nothing.
type pendingRefusal struct {
	cause    error
	deadline roce.Time
}

func (p *peer) suspectRefusal(now roce.Time, cause error) {
	if p.refused {
		return
	}
	p.refusal = pendingRefusal{cause, now.Add(refusalWait)}
	p.link.wakeAbout(p.refusal.deadline)
	if !p.path.probing() { // which asks questions of its own
		p.askEveryWay(now)
	}
}

func (p *peer) confirmRefusal(now roce.Time) {
	if cause := p.refusal.cause; cause != nil {
		p.refused, p.refusal = true, pendingRefusal{}
		p.report(Event{Kind: PeerRefused, MTU: p.datagramMTU(), Cause: cause})
		p.flush(now)
	}
}

// advanceRefusal dials afresh if no answer came, without a refusal's long back-off.
func (p *peer) advanceRefusal(now roce.Time) {
	switch {
	case p.refusal.cause == nil:
	case now < p.refusal.deadline:
		p.link.wakeAbout(p.refusal.deadline)
	default:
		p.refusal = pendingRefusal{}
		p.report(Event{Kind: ConnectFailed, Cause: errPeerInterfaceDown})
		p.reconnect(now, errPeerInterfaceDown)
	}
}
