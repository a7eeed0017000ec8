package overload

import (
	"slices"
	"time"

	"ipoibd/roce"
)

const (
	// slowResponse is about the time after which the protocols first repeat a request.
	slowResponse = 200 * time.Millisecond
	// maxDistantRTT is the longest round trip that distance alone may explain.
	maxDistantRTT = 1200 * time.Millisecond
	// waitFactor allows for responses that are slower than the measured ones.
	waitFactor = 3
	// maxWait leaves time to repeat a path probe before its path is given up.
	maxWait = 5 * time.Second

	// A result is used for this long after the latest response. That of a peer must
	// outlast the interval between its probes.
	linkLife = 10 * time.Second
	peerLife = 20 * time.Second
)

// Detector records the response times of one link's peers. The zero value is ready for use.
type Detector struct {
	recent [8]response // the latest of each of the last peers that answered, newest first
	link   backoff
	peers  map[roce.GID]roundTrip // only those whose latest round trip took slowResponse or more
}

type response struct {
	peer roce.GID
	wait time.Duration
}

type roundTrip struct {
	took    time.Duration
	backoff backoff
}

// backoff is a wait that applies for a limited time.
type backoff struct {
	wait    time.Duration
	expires roce.Time
}

func (b backoff) waitAt(now roce.Time) time.Duration {
	if now >= b.expires {
		return 0
	}
	return b.wait
}

// waitAfter returns the wait that a response calls for, or 0 if it is not slow. A peer whose
// round trip hardly changes is distant rather than slow: the delay of a queue varies widely.
func (d *Detector) waitAfter(peer roce.GID, took time.Duration) time.Duration {
	previous := d.peers[peer].took
	distant := took <= maxDistantRTT && (took-previous).Abs() < previous/8
	if took < slowResponse || distant {
		return 0
	}
	return min(waitFactor*took, maxWait)
}

// Answered records a response that came so long after its request was first sent. It may
// answer a repeat, so it cannot show that this one peer is slow.
//
// The link is judged by the second shortest wait among the last eight peers. Neither a few
// slow or lossy peers nor a single quick answer decide the result.
func (d *Detector) Answered(now roce.Time, peer roce.GID, took time.Duration) {
	if took < slowResponse {
		d.Forget(peer)
	}
	if now >= d.link.expires {
		clear(d.recent[:])
	}
	replaced := slices.IndexFunc(d.recent[:], func(r response) bool { return r.peer == peer })
	if replaced < 0 {
		replaced = len(d.recent) - 1
	}
	copy(d.recent[1:], d.recent[:replaced])
	d.recent[0] = response{peer, d.waitAfter(peer, took)}

	var waits [len(d.recent)]time.Duration
	for i, r := range d.recent {
		waits[i] = r.wait
	}
	slices.Sort(waits[:])
	d.link = backoff{waits[1], now.Add(linkLife)}
}

// Measured is Answered for a response that is known to answer the first copy of its
// request. It decides for that peer until the next such response, or any quick one.
func (d *Detector) Measured(now roce.Time, peer roce.GID, rtt time.Duration) {
	d.Answered(now, peer, rtt)
	if rtt < slowResponse {
		return
	}
	if d.peers == nil {
		d.peers = map[roce.GID]roundTrip{}
	}
	d.peers[peer] = roundTrip{rtt, backoff{d.waitAfter(peer, rtt), now.Add(peerLife)}}
}

// Forget discards what Measured has found out about a peer. Call it for a peer that has gone
// or fallen silent.
func (d *Detector) Forget(peer roce.GID) { delete(d.peers, peer) }

// Wait returns the least time to wait before any request is repeated. It is 0 unless the
// whole link is slow.
func (d *Detector) Wait(now roce.Time) time.Duration { return d.link.waitAt(now) }

// WaitFor is Wait for a request to one peer, which may be slower than the rest.
func (d *Detector) WaitFor(now roce.Time, peer roce.GID) time.Duration {
	return max(d.Wait(now), d.peers[peer].backoff.waitAt(now))
}
