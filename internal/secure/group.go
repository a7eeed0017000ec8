package secure

import (
	"io"
	"slices"
	"sync/atomic"
	"time"

	"ipoibd/roce"
)

const (
	// A new secret is handed out for this long before it is used.
	routineLead = 10 * time.Second
	urgentLead  = 3 * time.Second
	// withdrawAfter lets the last packets under the old one arrive.
	withdrawAfter = time.Second
)

// ownSecrets seal what this host sends to multicast groups.
//
//	state     handed out  seals with  until
//	steady    [A]         A           A is used and old, or worn, or known to an expelled host
//	leading   [A, B]      A           the lead is over
//	trailing  [A, B]      B           withdrawAfter
type ownSecrets struct {
	using atomic.Pointer[sealer]

	handed     []ownSecret
	generation uint32 // of handed
	nextStep   roce.Time
}

type ownSecret struct {
	secret secret
	sealer *sealer
}

func newOwnSecret(random io.Reader) ownSecret {
	var s secret
	must(io.ReadFull(random, s[:]))
	return ownSecret{s, newSealer(&s)}
}

func (o *ownSecrets) start(now roce.Time, random io.Reader) {
	o.handed, o.generation, o.nextStep = []ownSecret{newOwnSecret(random)}, 1, now.Add(renewAfter)
	o.using.Store(o.handed[0].sealer)
}

// replace begins a change. It discards any secret but the one in use.
func (o *ownSecrets) replace(now roce.Time, random io.Reader, lead time.Duration) {
	o.handed = slices.DeleteFunc(o.handed, func(s ownSecret) bool { return s.sealer != o.using.Load() })
	o.handed, o.nextStep = append(o.handed, newOwnSecret(random)), now.Add(lead)
	o.generation++
}

func (o *ownSecrets) deadline() roce.Time {
	if len(o.handed) == 1 && o.using.Load().worn() {
		return 0
	}
	return o.nextStep
}

// advance reports whether there is a new generation to hand out.
func (o *ownSecrets) advance(now roce.Time, random io.Reader) bool {
	if now < o.deadline() {
		return false
	}
	switch using, last := o.using.Load(), o.handed[len(o.handed)-1]; {
	case using != last.sealer:
		o.using.Store(last.sealer)
		o.nextStep = now.Add(withdrawAfter)
		return false
	case len(o.handed) > 1:
		o.handed, o.nextStep = []ownSecret{last}, now.Add(renewAfter-routineLead)
		o.generation++
	case using.counters[groupStream].Load() == 0:
		o.nextStep = now.Add(renewAfter - routineLead)
		return false
	default:
		o.replace(now, random, routineLead)
	}
	return true
}

func (o *ownSecrets) describe(h *hello) {
	h.generation = o.generation
	for i, s := range o.handed {
		h.secrets[i] = groupSecret{s.secret, uint32(min(s.sealer.counters[groupStream].Load(), maxCounter))}
	}
}

// heldSecrets open what one other host sends to groups.
type heldSecrets struct {
	generation uint32
	openers    []*opener
}

// take keeps the window of any secret that is known, so that a packet opens once
// however many of our addresses it reaches.
func (held *heldSecrets) take(h *hello, known []*opener) {
	held.generation, held.openers = h.generation, nil
	for _, g := range h.secrets {
		if g.secret == (secret{}) {
			continue
		}
		fresh := newOpener(&g.secret, g.next)
		if i := slices.IndexFunc(known, func(o *opener) bool { return o.id == fresh.id && o.iv == fresh.iv }); i >= 0 {
			fresh = known[i]
		}
		held.openers = append(held.openers, fresh)
	}
}
