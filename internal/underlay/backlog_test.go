package underlay

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/internal/lab"
	"ipoibd/roce"
)

func TestAFullSocketHoldsUpOnlyItsOwnTrains(t *testing.T) {
	a, b := lab.Pair(t, lab.Link{})
	from, to := open(t, a, a.IPv4, Options{Extra: []int{32 << 10}}), open(t, b, b.IPv4, Options{})
	if err := a.Ping(b.IPv4, 100); err != nil {
		t.Fatal(err)
	}
	a.Shape("eth0", "50mbit", 8<<20)

	const packets = 800
	var changes []bool
	small, batch := pathTo(from, b.IPv4), newBatch()
	small.SrcPort = from.Ports()[1]
	backlog := NewBacklog(8, 1<<20, func(s Source, full bool) {
		if changes = append(changes, full); s.Port != small.SrcPort {
			t.Errorf("port %d is said to be full, want only %d", s.Port, small.SrcPort)
		}
	})
	fill(t, batch, small, 16, 0, packets, segment)
	nobody := pathTo(from, b.IPv4)
	nobody.DstPort++
	fill(t, batch, nobody, 16, 0, 10, segment)

	if r := backlog.Send(0, batch, Table{from}); r != (Result{}) || backlog.Len() != 1 || len(batch.Trains()) != 0 {
		t.Fatalf("sending gave %+v and %d full sockets, want one, and the train behind it sent", r, backlog.Len())
	}
	if backlog.Retry() != roce.Time(maxStall) {
		t.Errorf("the retry is at %v", backlog.Retry())
	}
	for range packets {
		if backlog.Len() > 0 {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(backlog.Fd(0)), Events: unix.POLLOUT}}, int(patience.Milliseconds()))
			backlog.Send(0, batch, Table{from})
		}
	}
	expectInOrder(t, to.Sockets(0)[0], packets)
	if !slices.Equal(changes, []bool{true, false}) {
		t.Errorf("the socket was said to be full: %v, want once, and then not", changes)
	}
}
