package e2e

import (
	"testing"
	"time"

	"ipoibd/internal/lab"
)

func TestPingPassesABulkStreamOnASlowLink(t *testing.T) {
	t.Parallel()
	s := lab.NewSwitch(t, lab.Link{NoOffloads: true})
	a, b := s.AddHost(), s.AddHost()
	lab.Connect(a, b)
	// A full message takes 280 ms here, and the queue holds twice that.
	s.Shape(b.Port, "2mbit", 140_000)
	bulk := a.Stream(b, b.Overlay4)

	pings := a.PingSeries(b.Overlay4, 20*time.Millisecond, 3*time.Second)

	if median := pings.Percentile(50); pings.Lost() > 0 || median > 70*time.Millisecond {
		t.Errorf("%d of %d pings were lost and half took over %v: want none, and no wait for a message or a full queue",
			pings.Lost(), pings.Sent, median)
	}
	if n := bulk.Received(); n < 300_000 {
		t.Errorf("the stream carried only %d bytes meanwhile", n)
	}
}
