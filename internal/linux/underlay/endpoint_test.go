package underlay

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/internal/linux/hostnet"
	"ipoibd/internal/testkit/lab"
	"ipoibd/roce"
)

func TestTrainsArriveWithTheirPath(t *testing.T) {
	eachFamily(t, func(t *testing.T, ip func(*lab.Host) netip.Addr) {
		wholePair := func(t *testing.T) (a, b *lab.Host) { return lab.Pair(t, lab.Link{}) }
		for name, pair := range map[string]func(*testing.T) (a, b *lab.Host){"whole": wholePair, "segmented": segmentingPair} {
			a, b := pair(t)
			from := open(t, a, ip(a), Options{SourcePorts: 2})
			to := open(t, b, ip(b), Options{})
			data, other := pathTo(from, ip(b)), pathTo(from, ip(b))
			data.Class = roce.ClassOf(26) | roce.ECT0
			other.SrcPort = from.Ports()[1]

			batch := newBatch()
			fill(t, batch, data, 16, 0, 70, segment)
			fill(t, batch, other, 17, 70, 72, 64)
			mustSend(t, batch, from)

			data.HopLimit = 64
			other.HopLimit = 64
			for _, got := range expect(t, to.Sockets(0)[0], 72) {
				want := data
				if got.psn >= 70 {
					want = other
				}
				if got.path != want || want.SrcPort < firstSourcePort {
					t.Fatalf("%s: PSN %d came by %+v, want %+v", name, got.psn, got.path, want)
				}
			}
		}
	})
}

// The ICRC is computed for these IDs. Our own receiver accepts any, so a capture must check them.
func TestIPv4IDIsThePlaceInTheTrain(t *testing.T) {
	a, b := segmentingPair(t)
	from, to := open(t, a, a.IPv4, Options{}), open(t, b, b.IPv4, Options{})
	capture := b.Capture("eth0")
	batch := newBatch()
	fill(t, batch, pathTo(from, b.IPv4), 16, 0, 3, 512)
	fill(t, batch, pathTo(from, b.IPv4), 16, 3, 5, segment)
	mustSend(t, batch, from)
	expect(t, to.Sockets(0)[0], 5)

	var ids []uint16
	for _, d := range capture.Stop().UDP(roce.Port) {
		ids = append(ids, d.ID)
	}
	if want := []uint16{0, 1, 2, 0, 1}; !slices.Equal(ids, want) {
		t.Errorf("IDs are %v, want %v", ids, want)
	}
}

func TestIPv6AcceptsAZeroChecksum(t *testing.T) {
	a, b := lab.Pair(t, lab.Link{NoOffloads: true})
	from, to := open(t, a, a.IPv6, Options{}), open(t, b, b.IPv6, Options{})
	if err := setOptions(from.senders.all[0].fd, option{unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_TX, 1}); err != nil {
		t.Fatal(err)
	}
	batch := newBatch()
	fill(t, batch, pathTo(from, b.IPv6), 16, 0, 1, segment)
	mustSend(t, batch, from)
	expect(t, to.Sockets(0)[0], 1)
}

func TestEachQPNReachesItsWorker(t *testing.T) {
	eachFamily(t, func(t *testing.T, ip func(*lab.Host) netip.Addr) {
		const workers = 3
		a, b := lab.Pair(t, lab.Link{})
		from := open(t, a, ip(a), Options{})
		to := open(t, b, ip(b), Options{Workers: workers})
		for slot := range roce.PSN(15) {
			batch := newBatch()
			fill(t, batch, pathTo(from, ip(b)), 0x123450|roce.QPN(slot), slot, slot+1, 64)
			mustSend(t, batch, from)
		}
		for worker := range workers {
			for _, got := range expect(t, to.Sockets(worker)[0], 15/workers) {
				if int(got.psn)%workers != worker {
					t.Errorf("worker %d received slot %d", worker, got.psn)
				}
			}
		}
	})
}

func TestThePortIsNotShared(t *testing.T) {
	a, _ := lab.Pair(t, lab.Link{})
	open(t, a, a.IPv4, Options{Workers: 2})
	_, err := tryOpen(a, a.IPv4, Options{Workers: 2})
	if !errors.Is(err, unix.EADDRINUSE) || !strings.Contains(err.Error(), "rmmod rdma_rxe") {
		t.Errorf("a second endpoint on the address gave %v, want EADDRINUSE and the advice to unload rxe", err)
	}
}

func TestGroups(t *testing.T) {
	for _, name := range []string{"224.0.0.1", "239.192.127.255", "ff02::1", "ff12:401b:ffff::ffff:ffff"} {
		t.Run(name, func(t *testing.T) {
			group := netip.MustParseAddr(name)
			a, b := lab.Pair(t, lab.Link{})
			sender := a.IPv4
			first := b.IPv4
			second := netip.MustParseAddr("192.0.2.99")
			if group.Is6() {
				sender = a.IPv6
				first = b.IPv6
				second = netip.MustParseAddr("2001:db8::99")
			}
			b.IP("addr add %s dev eth0 nodad", second)
			members := []*Endpoint{open(t, a, sender, Options{}), open(t, b, first, Options{Workers: 2}), open(t, b, second, Options{})}
			hosts := []*lab.Host{a, b, b}
			for i, e := range members {
				if err := hosts[i].Do(func() error { return e.Join(group) }); err != nil {
					t.Fatal(err)
				}
			}
			batch := newBatch()
			fill(t, batch, pathTo(members[0], group), 0xffffff, 0, 3, 64)
			mustSend(t, batch, members[0])

			for _, e := range members[1:] {
				if got := expect(t, e.Sockets(0)[1], 3)[0].path.Dst.Addr(); got != group {
					t.Errorf("the destination is given as %s", got)
				}
				expect(t, e.Sockets(0)[0], 0)
			}
			expect(t, members[0].Sockets(0)[1], 0) // The sender does not receive its own multicast.
			if n := len(members[1].Sockets(1)); n != 1 {
				t.Errorf("worker 1 has %d sockets, want only its own", n)
			}
			members[1].Leave(group)
			if groups := members[1].Groups(); len(groups) != 0 {
				t.Errorf("after leaving, the groups are %v", groups)
			}
		})
	}
}

func TestOnlyTheOptionSetsThePriority(t *testing.T) {
	t.Run("0", func(t *testing.T) { wantPriority(t, 0) })
	t.Run("5", func(t *testing.T) { wantPriority(t, 5) })
}

func wantPriority(t *testing.T, priority int) {
	eachFamily(t, func(t *testing.T, ip func(*lab.Host) netip.Addr) {
		a, b := lab.Pair(t, lab.Link{})
		a.Run("nft", "add table inet t; add chain inet t out { type filter hook output priority 0; }; "+
			fmt.Sprintf("add rule inet t out udp dport 4791 meta priority != 0:%d drop", priority))
		from := open(t, a, ip(a), Options{Priority: priority})
		to := open(t, b, ip(b), Options{})
		classes := []roce.TrafficClass{roce.ClassOf(26) | roce.ECT0, roce.ClassOf(48), 0, roce.ClassOf(46), roce.ClassOf(26)}
		batch := newBatch()
		for i, class := range classes {
			path := pathTo(from, ip(b))
			path.Class = class
			fill(t, batch, path, 16, roce.PSN(i), roce.PSN(i+1), 64)
		}
		mustSend(t, batch, from)
		for _, got := range expect(t, to.Sockets(0)[0], len(classes)) {
			if got.path.Class != classes[got.psn] {
				t.Errorf("packet %d has class %#x, want %#x", got.psn, got.path.Class, classes[got.psn])
			}
		}
	})
}

func TestASmallBufferIsReportedAndItsDropsCounted(t *testing.T) {
	const buffer = 208 << 10
	a, b := segmentingPair(t)
	from := open(t, a, a.IPv4, Options{})
	to := open(t, b, b.IPv4, Options{Buffer: buffer})
	if to.Buffer() != buffer {
		t.Errorf("the buffer is reported as %d, want %d", to.Buffer(), buffer)
	}
	lab.Eventually(t, timeout, func() error {
		batch := newBatch()
		fill(t, batch, pathTo(from, b.IPv4), 16, 0, 120, segment)
		mustSend(t, batch, from)
		if to.Drops() == 0 {
			return fmt.Errorf("no drops are counted")
		}
		return nil
	})
}

func TestNoAllocations(t *testing.T) {
	a, b := lab.Pair(t, lab.Link{})
	from, to := open(t, a, a.IPv4, Options{}), open(t, b, b.IPv4, Options{})
	sender := NewSender(8)
	receiver := NewReceiver(8)
	batch := newBatch()
	table := Table{from}
	socket := to.Sockets(0)[0]
	path := pathTo(from, b.IPv4)
	packet, received := roce.Packet{Opcode: roce.OpSendMiddle, Payload: make([]byte, segment)}, 0
	readable := []unix.PollFd{{Fd: int32(socket.Fd()), Events: unix.POLLIN}}
	allocations := testing.AllocsPerRun(100, func() {
		batch.Add(&path, &packet)
		batch.Add(&path, &packet)
		sender.sendAll(0, batch, table)
		_, _ = unix.Poll(readable, 100) // The kernel may deliver the train later, from another thread.
		received += len(receiver.Receive(socket, 8))
	})
	if allocations != 0 || received == 0 {
		t.Errorf("%v allocations for each of %d trains, want none", allocations, received)
	}
}

func TestBufferRisesToTheSysctlLimitWithoutPrivilege(t *testing.T) {
	const huge = 1 << 29
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	limit := setBuffer(fd, unix.SO_RCVBUF, unix.SO_RCVBUF, huge) // what an unprivileged process is granted

	var e *Endpoint
	opened := make(chan error)
	go func() {
		runtime.LockOSThread() // and never unlocked, since the thread loses its capabilities
		var none [2]unix.CapUserData
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
		if err == nil {
			e, err = Open(0, hostnet.Address{Prefix: netip.MustParsePrefix("127.0.0.1/8"), Routed: true}, Options{Port: roce.Port, Buffer: huge})
		}
		opened <- err
	}()
	if err := <-opened; err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	if e.Buffer() != limit {
		t.Errorf("the buffer is %d bytes, want the limit of %d", e.Buffer(), limit)
	}
}

func TestSparePortsOpenOnFirstUseAndFollowTheExit(t *testing.T) {
	eachFamily(t, func(t *testing.T, ip func(*lab.Host) netip.Addr) {
		a, b := lab.Pair(t, lab.Link{})
		lab.Cable(a, "eth1", lab.NewHost(t, "nobody"), "eth0", lab.Link{})
		from := open(t, a, ip(a), Options{Spares: 2})
		to := open(t, b, ip(b), Options{})
		send := func(exit int, port uint16) {
			t.Helper()
			batch := newBatch()
			path := pathTo(from, ip(b))
			path.SrcPort = port
			fill(t, batch, path, 16, 0, 1, 64)
			if err := a.Do(func() error {
				err := from.SetDevices(exit, nil)
				NewSender(1).sendAll(0, batch, Table{from})
				return err
			}); err != nil {
				t.Fatal(err)
			}
			if got := expect(t, to.Sockets(0)[0], 1)[0].path.SrcPort; got != port {
				t.Errorf("it came from port %d, want %d", got, port)
			}
		}
		send(0, from.Spares()[0])
		a.IP("route add %s dev eth1", ip(b))
		for _, port := range append(from.Ports(), from.Spares()...) {
			send(from.address.IfIndex, port)
		}
	})
}

func TestForeignDevicesAreKeptOutAndCounted(t *testing.T) {
	eachFamily(t, func(t *testing.T, ip func(*lab.Host) netip.Addr) {
		a, b := lab.Pair(t, lab.Link{})
		from, to := open(t, a, ip(a), Options{}), open(t, b, ip(b), Options{})
		if err := to.SetDevices(0, map[int]bool{to.address.IfIndex: true}); err != nil {
			t.Fatal(err)
		}
		batch := newBatch()
		dropped := uint64(0)
		fill(t, batch, pathTo(from, ip(b)), 16, 0, 3, segment)
		mustSend(t, batch, from)
		lab.Eventually(t, timeout, func() error {
			expect(t, to.Sockets(0)[0], 0)
			dropped += to.TakeForeignCount()
			if dropped != 3 {
				return fmt.Errorf("%d dropped, want 3", dropped)
			}
			return nil
		})
	})
}
