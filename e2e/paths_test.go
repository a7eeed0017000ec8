package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
)

// openPorts returns the ports that a host's daemon has open, as a set for nftables.
func openPorts(h *lab.Host) string {
	var ports []string
	for line := range strings.Lines(h.Run("ss", "-Hanu")) {
		ports = append(ports, fmt.Sprint(netip.MustParseAddrPort(strings.Fields(line)[3]).Port()))
	}
	return "{ " + strings.Join(ports, ", ") + " }"
}

func TestTrafficMovesOffBlockedSourcePorts(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"connected", "datagram"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			a, b := lab.Pair(t, lab.Link{})
			lab.Connect(a, b, "--mode", mode)
			ping := func() error { return a.PingWithin(b.Overlay4, 1000, 100*time.Millisecond) }
			lab.Eventually(t, patience, ping)
			for range 2 {
				dropped := b.Drop(lab.RoCE + " udp sport " + openPorts(a))
				a.Drop(lab.RoCE + " udp sport " + openPorts(b))
				t.Logf("back after %v", lab.Eventually(t, 2*recovery, ping))
				if dropped.Packets() == 0 {
					t.Fatal("the drop rule matched no packet")
				}
			}
		})
	}
}

func TestGSOIsDisabledOnlyOnThePathThatDropsTrains(t *testing.T) {
	t.Parallel()
	hosts := lab.NewSwitch(t, lab.Link{NoOffloads: true}).AddHosts(3)
	a, b, c := hosts[0], hosts[1], hosts[2]
	// Kernels before 6.11 send no trains through a device without checksum offload.
	a.Run("ethtool", "-K", "eth0", "tx", "on")
	const laterInTrain = lab.RoCE + " ip id != 0"
	onBadPath := b.Drop(laterInTrain)
	onGoodPath := c.Filter(laterInTrain, "accept")
	onA := lab.Mesh(hosts)[0]

	stream := a.Stream(b, b.Overlay4)
	onA.AwaitOutput(string(ipoib.TrainsDisabled), patience)
	must(t, stream.Stop())
	before := onBadPath.Packets()
	must(t, a.Transfer(b, b.Overlay4, 4<<20))
	must(t, a.Transfer(c, c.Overlay4, 4<<20))
	if lost, inTrains := onBadPath.Packets()-before, onGoodPath.Packets(); lost > 10 || inTrains < 1000 {
		t.Errorf("%d packets went in trains on the bad path, and %d on the good one", lost, inTrains)
	}
}

// sentBy returns how many bytes have left by a device.
func sentBy(t *testing.T, h *lab.Host, device string) (bytes int) {
	t.Helper()
	var table []byte
	must(t, h.Do(func() (err error) {
		table, err = os.ReadFile("/proc/thread-self/net/dev")
		return err
	}))
	_, row, _ := strings.Cut(string(table), device+":")
	_, err := fmt.Sscan(strings.Fields(row)[8], &bytes)
	must(t, err)
	return bytes
}

// This test bounds a pause of half a second, so it does not run beside the others.
func TestTwoNICsShareTheLoadAndCoverForEachOther(t *testing.T) {
	carrier := func(a, _ *lab.Host) func() {
		a.IP("link set eth0 down")
		return func() { a.IP("link set eth0 up") }
	}
	silence := func(_, b *lab.Host) func() { return b.Drop(`iifname "eth0"`).Remove }
	for name, cut := range map[string]func(a, b *lab.Host) (restore func()){
		"carrier": carrier, "silence": silence, "carrier, sealed": carrier, "silence, sealed": silence,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := lab.Pair(t, lab.Link{})
			atA, atB := secondCable(a, b, lab.Link{})
			var key []string
			if strings.HasSuffix(name, "sealed") {
				key = []string{"--key-file", savedFile(t, newKey(t, a))}
			}
			onA := a.Daemon(append(a.Flags(a.IPv4, b.IPv4, atA, atB), key...)...)
			b.Daemon(append(b.Flags(a.IPv4, b.IPv4, atA, atB), key...)...)
			a.Shape("eth0", "20mbit", 64<<10)
			a.Shape("eth1", "20mbit", 64<<10)
			var streams []*lab.Stream
			for range 16 {
				streams = append(streams, a.Stream(b, b.Overlay4))
			}
			shared := func() error {
				first, second := sentBy(t, a, "eth0"), sentBy(t, a, "eth1")
				time.Sleep(200 * time.Millisecond)
				first = sentBy(t, a, "eth0") - first
				second = sentBy(t, a, "eth1") - second
				if min(first, second) < 50_000 {
					return fmt.Errorf("the devices sent %d and %d bytes", first, second)
				}
				return nil
			}
			lab.Eventually(t, patience, shared)
			onA.Metrics() // The metrics must stay valid with two paths to one host.

			restore := cut(a, b)
			pings := a.PingSeries(b.Overlay4, 10*time.Millisecond, time.Second)
			t.Logf("%d of %d pings lost, the slowest took %v", pings.Lost(), pings.Sent, pings.Percentile(100))
			if pings.Lost() > pings.Sent/2 {
				t.Errorf("%d of %d pings were lost", pings.Lost(), pings.Sent)
			}
			restore()
			t.Logf("the load was back after %v", lab.Eventually(t, patience, shared))
			a.Run("tc", "qdisc", "del", "dev", "eth0", "root") // With the shapers, the streams would take a minute to drain.
			a.Run("tc", "qdisc", "del", "dev", "eth1", "root")
			for _, s := range streams {
				must(t, s.Stop())
			}
		})
	}
}
