package ipoib

import (
	"time"

	"ipoibd/roce"
)

const (
	// crowd is how many key messages, with no lull between, make a cluster's start.
	crowd = 16
	lull  = 2 * time.Second
	// longestRush keeps steady renewals from passing for one.
	longestRush = 20 * time.Second
)

// introductions tells when many hosts are shaking hands with us at once. Each
// will then list its addresses in a greeting. Asking everyone for them meanwhile
// would take N³ packets among N hosts, and starve the handshakes.
type introductions struct {
	count            int
	first, last, now roce.Time
}

func (i *introductions) advance(now roce.Time) { i.now = now }

func (i *introductions) add(now roce.Time) {
	if i.count == 0 || now.Sub(i.last) >= lull {
		i.count, i.first = 0, now
	}
	i.count, i.last, i.now = i.count+1, now, now
}

func (i *introductions) busy() bool {
	return i.count >= crowd && i.now.Sub(i.last) < lull && i.now.Sub(i.first) < longestRush
}
