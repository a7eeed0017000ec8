package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
)

const (
	fullSize = 65520 // the interface's default MTU

	// patience is the timeout of a wait for which ipoibd promises no particular time.
	patience = 10 * time.Second
	// recovery is how soon traffic must resume after a peer returns.
	recovery = 2 * time.Second
)

func TestMain(m *testing.M) {
	if _, err := lab.Build(); err != nil {
		fmt.Fprintln(os.Stderr, "building ipoibd:", err)
		os.Exit(1)
	}
	lab.Isolate()
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// underlays picks a host's underlay address in each IP version.
var underlays = map[string]func(*lab.Host) netip.Addr{
	"IPv4": func(h *lab.Host) netip.Addr { return h.IPv4 },
	"IPv6": func(h *lab.Host) netip.Addr { return h.IPv6 },
}

// peerOf returns what a daemon's first interface knows of a peer.
func peerOf(t *testing.T, d *lab.Daemon, address netip.Addr) ipoib.PeerStatus {
	t.Helper()
	for _, p := range lab.StatusAs[ipoib.Status](d).Interfaces[0].Peers {
		if p.Address == address {
			return p
		}
	}
	t.Fatalf("%s does not list %v as a peer", d.Host.Name, address)
	return ipoib.PeerStatus{}
}

func dropped(d *lab.Daemon, direction, reason string) int {
	return int(d.Metrics().Sum("dropped_packets_total", "direction="+direction, "reason="+reason))
}

// awaitExactDrops waits until exactly n received packets have been dropped for a reason.
func awaitExactDrops(t *testing.T, d *lab.Daemon, reason string, n int) {
	t.Helper()
	lab.Eventually(t, patience, func() error {
		if got := dropped(d, "receive", reason); got != n {
			return fmt.Errorf("%s counts %d drops as %s, want %d", d.Host.Name, got, reason, n)
		}
		return nil
	})
}

func awaitAgreement(t *testing.T, a, b *lab.Daemon, connections int) {
	t.Helper()
	lab.Eventually(t, patience, func() error { return lab.Agree(a, b, connections) })
}

// pingUntil repeats a full-size ping until one is answered. Any goroutine may call it.
func pingUntil(deadline time.Time, from, to *lab.Host) error {
	for {
		err := from.PingWithin(to.Overlay4, fullSize, 200*time.Millisecond)
		if time.Now().After(deadline) {
			return errors.Join(fmt.Errorf("no traffic from %s to %s in time", from.Name, to.Name), err)
		}
		if err == nil {
			return nil
		}
	}
}

// nudge sends one small packet through the tunnel, and expects no answer.
func nudge(t *testing.T, from *lab.Host, to netip.Addr) {
	t.Helper()
	_, err := from.ListenUDP(from.Overlay4, 0).WriteToUDPAddrPort([]byte("nudge"), netip.AddrPortFrom(to, discardPort))
	must(t, err)
}

const discardPort = 9

// blast sends full-size UDP packets to each address in turn, until stop is
// called or a minute has passed. It ignores errors: the interface may vanish.
func blast(t *testing.T, from *lab.Host, to ...netip.Addr) (stop func()) {
	t.Helper()
	socket := from.ListenUDP(netip.IPv4Unspecified(), 0)
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		payload := make([]byte, fullSize-28)
		end := time.Now().Add(time.Minute)
		for i := 0; time.Now().Before(end); i++ {
			select {
			case <-done:
				return
			default:
				_, _ = socket.WriteToUDPAddrPort(payload, netip.AddrPortFrom(to[i%len(to)], discardPort))
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		running.Wait()
		_ = socket.Close()
	})
	t.Cleanup(stop)
	return stop
}

func addressOf(socket *net.UDPConn) netip.AddrPort {
	return socket.LocalAddr().(*net.UDPAddr).AddrPort()
}

func readUDP(t *testing.T, socket *net.UDPConn) []byte {
	t.Helper()
	buffer := make([]byte, 1<<16)
	must(t, socket.SetReadDeadline(time.Now().Add(patience)))
	n, err := socket.Read(buffer)
	must(t, err)
	return buffer[:n]
}
