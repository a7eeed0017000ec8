package secure

import (
	"bytes"
	"cmp"
	"slices"
	"sync"

	"ipoibd/roce"
)

// Pair is a local GID table entry and a remote address.
type Pair struct {
	Index         roce.GIDIndex
	Local, Remote roce.GID
}

func leaving(p *roce.Path) Pair  { return Pair{p.Index, p.Src, p.Dst} }
func arriving(p *roce.Path) Pair { return Pair{p.Index, p.Dst, p.Src} }

// IsGroup reports whether the remote address is a multicast group.
func (p Pair) IsGroup() bool { return isGroup(p.Remote) }

func isGroup(g roce.GID) bool { return g[0] == 0xff || g.Is4() && g[12]>>4 == 0xe }

func comparePairs(a, b Pair) int {
	return cmp.Or(bytes.Compare(a.Remote[:], b.Remote[:]), cmp.Compare(a.Index, b.Index), bytes.Compare(a.Local[:], b.Local[:]))
}

// table finds peers. Gates read it, and it changes only under the guard's lock.
// Its own lock is never held for longer than a look-up.
type table struct {
	mu       sync.RWMutex
	byRemote map[roce.GID][]*peer // the slices never change
	len      int
}

func (t *table) at(remote roce.GID) []*peer {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.byRemote[remote]
}

func (t *table) find(pair Pair) *peer {
	for _, p := range t.at(pair.Remote) {
		if p.pair == pair {
			return p
		}
	}
	return nil
}

func (t *table) add(p *peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byRemote[p.pair.Remote] = append(slices.Clone(t.byRemote[p.pair.Remote]), p)
	t.len++
}

func (t *table) remove(p *peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	rest := slices.DeleteFunc(slices.Clone(t.byRemote[p.pair.Remote]), func(q *peer) bool { return q == p })
	if t.byRemote[p.pair.Remote] = rest; len(rest) == 0 {
		delete(t.byRemote, p.pair.Remote)
	}
	t.len--
}

// all is sorted, so that a seeded run repeats.
func (t *table) all() (peers []*peer) {
	t.mu.RLock()
	for _, some := range t.byRemote {
		peers = append(peers, some...)
	}
	t.mu.RUnlock()
	slices.SortFunc(peers, func(a, b *peer) int { return comparePairs(a.pair, b.pair) })
	return peers
}
