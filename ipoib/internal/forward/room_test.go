package forward

import (
	"testing"
	"time"

	"ipoibd/rc"
	"ipoibd/roce"
)

// guest is a line that counts what its room has dropped.
type guest struct {
	line
	crowded, late int
}

func newGuest() *guest {
	g := new(guest)
	g.dismiss = func(packets int, crowded bool) {
		if crowded {
			g.crowded += packets
		} else {
			g.late += packets
		}
	}
	return g
}

func TestAFullRoomMakesWayForANewcomerAndFreesEverything(t *testing.T) {
	const limit = 1 << 20
	main, side := rc.NewPool(limit), rc.NewPool(2*limit)
	r := newRoom(side, limit, time.Second)
	hold := func(g *guest) bool { return r.hold(1, &g.line, packet{message: main.Get(1000)}, main) }

	greedy := newGuest()
	for hold(greedy) {
	}
	if greedy.bytes > limit*3/4 {
		t.Errorf("one line took %d bytes of %d", greedy.bytes, limit)
	}
	var last *guest
	for n := range 5000 {
		if last = newGuest(); !hold(last) || r.bytes > limit {
			t.Fatalf("newcomer %d was refused, or the room holds %d bytes", n, r.bytes)
		}
	}
	if greedy.crowded == 0 || last.crowded != 0 {
		t.Errorf("the oldest line lost %d packets and the newest %d", greedy.crowded, last.crowded)
	}
	r.advance(r.deadline())
	if last.late != 1 || r.deadline() != roce.Never || main.InUse()+side.InUse() != 0 {
		t.Errorf("%d late, deadline %v, %d bytes in use", last.late, r.deadline(), main.InUse()+side.InUse())
	}
}
