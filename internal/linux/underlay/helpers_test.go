package underlay

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/linux/hostnet"
	"ipoibd/internal/testkit/lab"
	"ipoibd/roce"
)

func TestMain(m *testing.M) {
	lab.Isolate()
	m.Run()
}

const (
	timeout = 10 * time.Second
	segment = 1024
)

func eachFamily(t *testing.T, test func(t *testing.T, ip func(*lab.Host) netip.Addr)) {
	t.Run("IPv4", func(t *testing.T) { test(t, func(h *lab.Host) netip.Addr { return h.IPv4 }) })
	t.Run("IPv6", func(t *testing.T) { test(t, func(h *lab.Host) netip.Addr { return h.IPv6 }) })
}

// segmentingPair returns two hosts, the first of which cuts each train into packets before it
// crosses the cable. Checksum offload stays on, since kernels before 6.11 refuse trains without it.
func segmentingPair(t *testing.T) (a, b *lab.Host) {
	t.Helper()
	a, b = lab.Pair(t, lab.Link{})
	a.Run("ethtool", "-K", "eth0", "tx-udp-segmentation", "off")
	return a, b
}

func tryOpen(h *lab.Host, ip netip.Addr, o Options) (e *Endpoint, err error) {
	o.Port = roce.Port
	err = h.Do(func() error {
		host, err := hostnet.Read()
		if err != nil {
			return err
		}
		a, ok := host.Find(ip)
		if !ok {
			return fmt.Errorf("%s is not on the host", ip)
		}
		e, err = Open(0, a, o)
		return err
	})
	return e, err
}

func open(t *testing.T, h *lab.Host, ip netip.Addr, o Options) *Endpoint {
	t.Helper()
	e, err := tryOpen(h, ip, o)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = e.Close() })
	return e
}

func pathTo(from *Endpoint, to netip.Addr) roce.Path {
	return roce.Path{Src: from.local.Dst, SrcPort: from.Ports()[0], Dst: roce.GIDOf(to), DstPort: roce.Port}
}

func payload(psn roce.PSN, size int) []byte { return bytes.Repeat([]byte{byte(psn)}, size) }

// fill adds packets for a QP with the PSNs from first up to, but not including, end.
func fill(t *testing.T, b *roce.Batch, path roce.Path, qpn roce.QPN, first, end roce.PSN, size int) {
	t.Helper()
	for psn := first; psn < end; psn++ {
		if !b.Add(&path, &roce.Packet{Opcode: roce.OpSendMiddle, DestQPN: qpn, PSN: psn, Payload: payload(psn, size)}) {
			t.Fatalf("the batch is full at PSN %d", psn)
		}
	}
}

func newBatch() *roce.Batch { return roce.NewBatch(1<<20, 256) }

func mustSend(t *testing.T, b *roce.Batch, e *Endpoint) {
	t.Helper()
	if r := NewSender(64).sendAll(0, b, Table{e}); r != (Result{}) {
		t.Fatalf("sending gave %+v, want no drops", r)
	}
}

// An arrival is a packet whose ICRC and payload were found correct.
type arrival struct {
	path roce.Path
	psn  roce.PSN
}

// expect waits for exactly n packets.
func expect(t *testing.T, s *Socket, n int) (got []arrival) {
	t.Helper()
	receiver := NewReceiver(8)
	lab.Eventually(t, timeout, func() error {
		for trains := receiver.Receive(s, 8); len(trains) > 0; trains = receiver.Receive(s, 8) {
			for i := range trains {
				var r roce.Reader
				for r.Reset(&trains[i]); r.More(); {
					var p roce.Packet
					if err := r.Next(&p); err != nil || !bytes.Equal(p.Payload, payload(p.PSN, len(p.Payload))) {
						t.Fatalf("packet %d is damaged: %v", len(got), err)
					}
					got = append(got, arrival{trains[i].Path, p.PSN})
				}
			}
		}
		if len(got) != n {
			return fmt.Errorf("received %d packets, want %d", len(got), n)
		}
		return nil
	})
	return got
}

func expectInOrder(t *testing.T, s *Socket, n int) {
	t.Helper()
	for i, a := range expect(t, s, n) {
		if int(a.psn) != i {
			t.Fatalf("packet %d has PSN %d", i, a.psn)
		}
	}
}

// sendAll steps through b until it is empty or a socket is full.
func (s *Sender) sendAll(now roce.Time, b *roce.Batch, table Table) (r Result) {
	for len(b.Trains()) > 0 && !r.Blocked {
		b.Discard(s.step(now, b.Trains(), table, &r))
	}
	return r
}
