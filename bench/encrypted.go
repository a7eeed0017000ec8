package main

import (
	"crypto/rand"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"ipoibd/internal/secure"
	"ipoibd/internal/testkit/lab"
	"ipoibd/roce"
)

func encryptedScenarios() []scenario {
	return []scenario{
		encrypted(oneStream(), append(keyedSpeed(0.55), timesWireguard(2.5)...)),
		encrypted(manyToOne(), keyedSpeed(0.4)),
		encrypted(allToAll(), keyedSpeed(0.4)),
		encrypted(forwarded(), append(timesWireguard(2), fasterThanNebula)),
		encrypted(throughput("tcp-9000", "One TCP stream, link MTU 9000", nil, lab.Link{MTU: 9000}), []target{{versus: wireguard}, fasterThanNebula}),
		encrypted(roundTrip(), []target{{atMost: 1.25, versus: relay}, {atMost: 1, versus: nebula}, {atMost: 0.5, versus: wireguard}}),
		encrypted(allocations(), []target{{atMost: 1}}),
		encrypted(allPairs("cluster-100", 100, listed, 20*time.Second), []target{{atMost: 20}}),
		encrypted(allPairs("cluster-100-multicast", 100, discovered, 20*time.Second), []target{{atMost: 20}}),
		junkHandshakes(),
	}
}

var fasterThanNebula = target{atLeast: 1.3, versus: nebula}

func keyedSpeed(ofRelay float64) []target {
	return []target{{atLeast: ofRelay, versus: relay}, fasterThanNebula}
}

// encrypted returns a scenario that reports the first row of s for an ipoibd with
// a key, beside the other tunnels that encrypt and the relay.
func encrypted(s scenario, targets []target) scenario {
	const prefix = "key-"
	first := s.rows[0]
	contenders := slices.DeleteFunc([]string{ipoibd, wireguard, nebula, relay}, func(name string) bool {
		return !contender{name: name}.runsIn(s)
	})
	return scenario{
		name: prefix + s.name, contenders: contenders,
		rows: []row{{name: prefix + first.name, title: "With a key: " + first.title, unit: first.unit, targets: targets}},
		run: func(t *trial) {
			t.useKey()
			t.rowPrefix = prefix
			s.run(t)
		},
	}
}

// useKey gives a key to every ipoibd that the trial starts from now on.
func (t *trial) useKey() {
	path := filepath.Join(t.tempDir(), "key")
	t.check(os.WriteFile(path, []byte(secure.GenerateKey()), 0o600))
	t.flags = append(t.flags, "--key-file", path)
}

func junkHandshakes() scenario {
	const name, title = "key-junk", "With a key, beside 50,000 junk handshakes a second: "
	return scenario{
		name: name, contenders: []string{ipoibd},
		rows: []row{
			{name: name, title: title + "one TCP stream", unit: "% of its rate", targets: []target{{atLeast: 50}}},
			{name: name + "-refused", title: title + "handshakes refused", unit: "thousand/s"},
			memoryRow(name),
		},
		run: func(t *trial) {
			t.useKey()
			a, b := lab.Pair(t, lab.Link{})
			n := t.connect(b, a)
			undisturbed := t.iperf(a, b, n.address(b)).wait()
			began := time.Now()
			stop := t.sendJunk(a, b, 50_000)
			flooded := t.iperf(a, b, n.address(b)).wait()
			stop()
			seconds := time.Since(began).Seconds()
			t.record(name, 100*flooded.Rate/undisturbed.Rate)
			t.record(name+"-refused", n.daemons[0].Metrics().Sum("dropped_packets_total", "reason=wrong_key")/seconds/1000)
			t.recordMemory(name, n.processes)
		},
	}
}

// sendJunk sends handshake initiations that are valid except for their MAC,
// until stop is called or a minute after the trial should have ended.
func (t *trial) sendJunk(from, to *lab.Host, perSecond float64) (stop func()) {
	socket := from.ListenUDP(from.IPv4, 0)
	path := roce.Path{Src: roce.GIDOf(from.IPv4), Dst: roce.GIDOf(to.IPv4), SrcPort: netip.MustParseAddrPort(socket.LocalAddr().String()).Port(), DstPort: roce.Port}
	mad := make([]byte, 256)
	rand.Read(mad[24:])
	copy(mad, "\x01\x09\x01\x03")
	mad[17] = 1
	batch := roce.NewBatch(0, 1)
	packet := secure.QP.Packet(roce.QP1, mad)
	batch.Add(&path, &packet)

	var stopped atomic.Bool
	var sending sync.WaitGroup
	sending.Go(func() {
		limit := t.length() + time.Minute
		start := time.Now()
		for sent := 0.0; !stopped.Load() && time.Since(start) < limit; sent++ {
			if sent > perSecond*time.Since(start).Seconds() {
				time.Sleep(time.Millisecond)
			}
			_, _ = socket.WriteToUDPAddrPort(batch.Trains()[0].Data, netip.AddrPortFrom(to.IPv4, roce.Port))
		}
	})
	stop = func() {
		stopped.Store(true)
		sending.Wait()
	}
	t.Cleanup(stop)
	return stop
}
