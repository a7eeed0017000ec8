package overload

import (
	"slices"
	"time"

	"ipoibd/roce"
)

const (
	// slowResponse is about the time after which the protocols first repeat a request.
	slowResponse = 200 * time.Millisecond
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
	link   verdict
	slow   map[roce.GID]verdict // the peers whose latest round trip was slow
}

type response struct {
	peer roce.GID
	took time.Duration
}

// verdict is a wait that applies for a limited time.
type verdict struct {
	wait    time.Duration
	expires roce.Time
}

func newVerdict(took time.Duration, expires roce.Time) verdict {
	if took < slowResponse {
		return verdict{expires: expires}
	}
	return verdict{wait: min(waitFactor*took, maxWait), expires: expires}
}

func (v verdict) waitAt(now roce.Time) time.Duration {
	if now >= v.expires {
		return 0
	}
	return v.wait
}

// Answered records a response that came so long after its request was first sent. It may
// answer a repeat, so it cannot show that this one peer is slow.
//
// The link is judged by the second fastest of the last eight peers. Neither a few slow
// or lossy peers nor a single quick answer decide the result.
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
	d.recent[0] = response{peer, took}

	var times [len(d.recent)]time.Duration
	for i, r := range d.recent {
		times[i] = r.took
	}
	slices.Sort(times[:])
	d.link = newVerdict(times[1], now.Add(linkLife))
}

// Measured is Answered for a response that is known to answer the first copy of its
// request. It decides for that peer until the next quick response.
func (d *Detector) Measured(now roce.Time, peer roce.GID, rtt time.Duration) {
	d.Answered(now, peer, rtt)
	if rtt < slowResponse {
		return
	}
	if d.slow == nil {
		d.slow = map[roce.GID]verdict{}
	}
	d.slow[peer] = newVerdict(rtt, now.Add(peerLife))
}

// Forget discards what Measured has found out about a peer. Call it for a peer that has gone.
func (d *Detector) Forget(peer roce.GID) { delete(d.slow, peer) }

// Wait returns the least time to wait before any request is repeated. It is 0 unless the
// whole link is slow.
func (d *Detector) Wait(now roce.Time) time.Duration { return d.link.waitAt(now) }

// WaitFor is Wait for a request to one peer, which may be slower than the rest.
func (d *Detector) WaitFor(now roce.Time, peer roce.GID) time.Duration {
	return max(d.Wait(now), d.slow[peer].waitAt(now))
}
