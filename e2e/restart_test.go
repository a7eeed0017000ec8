package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
	"ipoibd/roce"
)

// crash kills and restarts b's daemon, and requires traffic to resume in time. The round number
// selects who sends first: a, b or both.
func crash(t *testing.T, round int, onA, onB *lab.Daemon) {
	t.Helper()
	a, b := onA.Host, onB.Host
	onB.Kill()
	deadline := time.Now().Add(recovery)
	onB.Restart()
	var pings sync.WaitGroup
	var fromA, fromB error
	if round%3 != 1 {
		pings.Go(func() { fromA = pingUntil(deadline, a, b) })
	}
	if round%3 != 0 {
		pings.Go(func() { fromB = pingUntil(deadline, b, a) })
	}
	pings.Wait()
	if err := errors.Join(fromA, fromB); err != nil {
		t.Fatalf("restart %d: %v", round, err)
	}
}

func TestTransferSurvivesFiftyCrashes(t *testing.T) {
	a, b := lab.Pair(t, lab.Link{})
	onA, onB := lab.Connect(a, b)
	stream := a.Stream(b, b.Overlay4)
	for round := range 50 {
		before := stream.Received()
		lab.Eventually(t, 2*patience, func() error {
			if stream.Received() < before+8<<20 {
				return fmt.Errorf("the transfer has stalled before restart %d", round)
			}
			return nil
		})
		crash(t, round, onA, onB)
		awaitAgreement(t, onA, onB, 1)
	}
	must(t, stream.Stop())
	lab.Eventually(t, patience, func() error {
		if n := lab.StatusAs[ipoib.Status](onA).BufferBytes; n != 0 {
			return fmt.Errorf("the survivor still holds %d bytes of packets", n)
		}
		return nil
	})
}

// No transfer is running here, so the test controls which end sends first.
func TestIdlePeerCrashes(t *testing.T) {
	for _, connections := range []int{1, 4} {
		t.Run(fmt.Sprintf("connections=%d", connections), func(t *testing.T) {
			t.Parallel()
			a, b := lab.Pair(t, lab.Link{})
			onA, onB := lab.Connect(a, b, "--connections", fmt.Sprint(connections))
			must(t, a.Ping(b.Overlay4, fullSize))
			for round := range 9 {
				crash(t, round, onA, onB)
				awaitAgreement(t, onA, onB, connections)
			}
		})
	}
}

func TestPacketOfAnOldConnectionIsRefused(t *testing.T) {
	t.Parallel()
	a, b := lab.Pair(t, lab.Link{NoOffloads: true})
	onA, onB := lab.Connect(a, b)
	out, in := a.ListenUDP(a.Overlay4, 0), b.ListenUDP(b.Overlay4, 0)
	carry := func(text string) {
		t.Helper()
		_, err := out.WriteToUDPAddrPort([]byte(text), addressOf(in))
		must(t, err)
		if got := readUDP(t, in); string(got) != text {
			t.Fatalf("%q arrived in place of %q", got, text)
		}
	}
	capture := b.Capture("eth0")
	carry("before the crash")
	var old []byte
	for _, d := range capture.Stop().UDP(roce.Port) {
		if bytes.Contains(d.Payload, []byte("before the crash")) {
			old = envelope{from: a.IPv4, to: b.IPv4, port: d.From.Port(), id: d.ID}.wrap(d.Payload)
		}
	}
	if old == nil {
		t.Fatal("the capture lacks the packet")
	}

	crash(t, 0, onA, onB)
	awaitAgreement(t, onA, onB, 1)
	refused := dropped(onB, "receive", "unknown_qp")
	rawSender(t, a, b.IPv4)(old)
	awaitExactDrops(t, onB, "unknown_qp", refused+1)
	carry("after the crash")
}
