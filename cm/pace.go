package cm

import (
	"slices"
	"time"

	"ipoibd/roce"
)

const (
	// maxPatience keeps a peer that has just returned from waiting long for a resend.
	maxPatience = 1500 * time.Millisecond
	// paceMemory is how long an answer says anything about the next.
	paceMemory = 5 * time.Second
)

// pace notices when every answer is slow, as when a whole cluster starts at once.
// Resends would then only add to the load. One quick answer among the last few
// ends it, so a peer that is slow or lossy does not hold back the others.
type pace struct {
	waits  [4]time.Duration
	next   int
	latest roce.Time
}

// answered notes that a request first sent at asked has been answered.
func (p *pace) answered(now, asked roce.Time) {
	if now.Sub(p.latest) > paceMemory {
		clear(p.waits[:])
	}
	p.waits[p.next], p.next, p.latest = now.Sub(asked), (p.next+1)%len(p.waits), now
}

// patience returns how long to wait for an answer, which is at least the agreed timeout.
func (p *pace) patience(now roce.Time, agreed time.Duration) time.Duration {
	if now.Sub(p.latest) > paceMemory {
		return agreed
	}
	return max(agreed, min(3*slices.Min(p.waits[:]), maxPatience))
}
