package daemon

import "testing"

func TestSmallPacketsAreReadSinglyUntilManyAreWaiting(t *testing.T) {
	var limit readLimit
	// turn reads from a queue of equal-sized packets, and returns how many it got.
	turn := func(waiting, size int) int {
		n := min(waiting, limit.packets())
		limit.update(n, n*size)
		return n
	}

	turn(1, 60_000)
	if limit.packets() == 1 {
		t.Error("a large packet started single reads")
	}
	turn(1, 100)
	if limit.packets() != 1 {
		t.Error("a single small packet did not start single reads")
	}
	for range singleReads {
		turn(1000, 100)
	}
	for range 2 {
		n := turn(1000, 100)
		if n < readPackets {
			t.Errorf("read %d packets from a full queue, want at least %d", n, readPackets)
		}
	}
}

func TestABacklogIsReadFasterThanABatchSendsIt(t *testing.T) {
	var limit readLimit
	for range 100 {
		limit.update(4, limit.bytes())
	}
	if n := limit.bytes(); n < 2*batchBytes || n > 8*batchBytes {
		t.Errorf("a turn reads %d bytes of a lasting backlog, and a batch sends %d", n, batchBytes)
	}
	limit.update(2, 100_000)
	if n := limit.bytes(); n != readBytes {
		t.Errorf("a turn reads %d bytes after the backlog has gone, want %d", n, readBytes)
	}
}

func TestTheLimitDoublesOnlyIfThatOutrunsABatch(t *testing.T) {
	for size, want := range map[int]int{100: readPackets, 1000: readPackets, 1280: readPackets << maxDoublings} {
		var limit readLimit
		for range 100 {
			limit.update(limit.packets(), limit.packets()*size)
		}
		if n := limit.packets(); n != want {
			t.Errorf("a turn reads %d packets from a backlog of %d-byte packets, want %d", n, size, want)
		}
	}
}
