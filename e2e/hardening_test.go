package e2e

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/testkit/lab"
	"ipoibd/internal/wire/mad"
	"ipoibd/ipoib"
	"ipoibd/roce"
)

// A noisyHost sends hand-built packets to one daemon in the lab.
type noisyHost struct {
	t      *testing.T
	socket *net.UDPConn
	path   roce.Path
	batch  *roce.Batch
	bytes  *rand.ChaCha8
	random *rand.Rand
	// qpn and overlay belong to the daemon's interface.
	qpn     roce.QPN
	overlay netip.Addr
}

const noisyQPN = 0x48

func newNoisyHost(t *testing.T, h *lab.Host, to *lab.Daemon) *noisyHost {
	t.Helper()
	bytes := rand.NewChaCha8([32]byte{})
	return &noisyHost{
		t:       t,
		socket:  h.ListenUDP(h.IPv4, roce.Port),
		path:    roce.Path{Src: roce.GIDOf(h.IPv4), Dst: roce.GIDOf(to.Host.IPv4), SrcPort: roce.Port, DstPort: roce.Port},
		batch:   roce.NewBatch(1<<17, 1),
		bytes:   bytes,
		random:  rand.New(bytes),
		qpn:     lab.StatusAs[ipoib.Status](to).Interfaces[0].QPN,
		overlay: to.Host.Overlay4,
	}
}

func (n *noisyHost) write(datagram []byte) {
	if _, err := n.socket.WriteToUDPAddrPort(datagram, netip.AddrPortFrom(n.path.Dst.Addr(), roce.Port)); err != nil {
		n.t.Fatal(err)
	}
}

func (n *noisyHost) send(p roce.Packet) {
	n.batch.Reset()
	if !n.batch.Add(&n.path, &p) {
		n.t.Fatal("no room for one packet")
	}
	n.write(n.batch.Trains()[0].Data)
}

func (n *noisyHost) noise(size int) []byte {
	b := make([]byte, size)
	_, _ = n.bytes.Read(b)
	return b
}

func (n *noisyHost) sendMAD(b []byte) {
	n.send(roce.UD{QPN: roce.QP1, PKey: roce.DefaultPKey, QKey: roce.QP1QKey}.Packet(roce.QP1, b))
}

func (n *noisyHost) sendFrame(b []byte) {
	n.send(roce.UD{QPN: noisyQPN, PKey: roce.DefaultPKey, QKey: 0xb1b}.Packet(n.qpn, b))
}

// sendREQ sends a valid REQ for a new connection.
func (n *noisyHost) sendREQ() {
	req := &mad.REQ{
		Header:    mad.Header{TransactionID: n.random.Uint64(), LocalCommID: mad.CommID(n.random.Uint32() | 1)},
		ServiceID: mad.PrefixRFC.Service(n.qpn),
		GUID:      1,
		QPN:       roce.QPN(2 + n.random.IntN(1<<23)),
		PKey:      roce.DefaultPKey,
		PathMTU:   1024,
		LocalGID:  n.path.Src, RemoteGID: n.path.Dst,
		RemoteCMTimeout: 20, LocalCMTimeout: 20, MaxCMRetries: 15, RetryCount: 7, AckTimeout: 14,
	}
	mad.Private{QPN: noisyQPN, ReceiveMTU: 65524}.Put(req)
	n.sendMAD(mad.Encode(req))
}

// confirm answers each waiting REP with an RTU, so that the daemon logs new connections.
func (n *noisyHost) confirm() {
	const headers = 12 + 8 // BTH and DETH
	buffer := make([]byte, 2048)
	for {
		var size int
		onSocket(n.t, n.socket, func(fd int) error {
			size, _ = syscall.Read(fd, buffer) // The size is negative when the socket is empty.
			return nil
		})
		if size < 0 {
			return
		}
		if m, err := mad.Parse(buffer[headers:][:mad.Size]); err == nil && m.Attribute() == mad.AttrREP {
			n.sendMAD(mad.Encode(&mad.RTU{Header: m.Head().Reply()}))
		}
	}
}

// sendARP sends an ARP request for the daemon's address, from a random source IP address.
func (n *noisyHost) sendARP() {
	own := []byte{198, 18, byte(n.random.Uint32()), byte(n.random.Uint32())}
	n.sendFrame(slices.Concat(
		[]byte{0x08, 0x06, 0, 0, 0, 32, 0x08, 0x00, 20, 4, 0, 1},
		binary.BigEndian.AppendUint32(nil, 0x80<<24|noisyQPN), n.path.Src[:], own,
		make([]byte, 20), n.overlay.AsSlice()))
}

// sendGarbage sends a packet whose outer layers are valid, and whose remainder is random.
func (n *noisyHost) sendGarbage() {
	switch n.random.IntN(5) {
	case 0:
		n.write(n.noise(1 + n.random.IntN(1400)))
	case 1:
		n.send(roce.Packet{Opcode: roce.OpSendOnly, PKey: roce.DefaultPKey, AckReq: true,
			DestQPN: roce.QPN(n.random.IntN(1 << 24)), Payload: n.noise(n.random.IntN(1024))})
	case 2:
		n.sendMAD(n.noise(mad.Size))
	case 3:
		n.sendMAD(append(mad.Encode(&mad.REQ{})[:24], n.noise(mad.Size-24)...))
	case 4:
		n.sendFrame(append([]byte{0x08, 0x06, 0, 0}, n.noise(n.random.IntN(100))...))
	}
}

func TestSourceNotLetInGetsNothing(t *testing.T) {
	t.Parallel()
	const config = "peers: 192.0.2.2\ninterfaces:\n  - addresses: 198.51.100.1/24\n    name: ib0\n"
	hosts := lab.NewSwitch(t, lab.Link{}).AddHosts(3)
	a, b, c := hosts[0], hosts[1], hosts[2]
	path := savedFile(t, config)
	onA := a.Daemon("--config", path)
	b.Daemon(b.Flags(a.IPv4)...)
	stranger := newNoisyHost(t, c, onA)
	replies := c.Filter("ip saddr "+a.IPv4.String(), "accept")

	for range 20 {
		stranger.sendARP()
		stranger.sendREQ()
		stranger.sendGarbage()
	}
	awaitDrops(t, onA, "not_allowed", 40)
	wantEcho(t, a, b.Overlay4, 65520) // Whatever A had to send has left by now.
	if n := replies.Packets(); n != 0 {
		t.Errorf("the stranger got %d packets", n)
	}
	link := lab.StatusAs[ipoib.Status](onA).Interfaces[0]
	if len(link.Refusals) == 0 || link.Refusals[0].Source != c.IPv4 {
		t.Errorf("the refusals are %+v, want the stranger's", link.Refusals)
	}
	link.Refusals = nil
	if strings.Contains(fmt.Sprint(link), c.IPv4.String()) || strings.Contains(fmt.Sprint(link), "198.18.") {
		t.Errorf("the stranger left more state: %+v", link)
	}

	// The same packets are answered once their source is let in.
	if err := os.WriteFile(path, []byte(config+"allow: 192.0.2.3/32\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	onA.Signal(syscall.SIGHUP)
	lab.Eventually(t, 10*time.Second, func() error {
		stranger.sendARP()
		stranger.sendREQ()
		status := lab.StatusAs[ipoib.Status](onA).Interfaces[0]
		learnt := slices.ContainsFunc(status.Neighbors, func(n ipoib.AddressStatus) bool { return n.Peer == c.IPv4 })
		if n := replies.Packets(); n == 0 || !learnt || len(onA.Connections(c.IPv4)) == 0 {
			return fmt.Errorf("%d replies, and the state %+v", n, status)
		}
		return nil
	})
}

// Not parallel: the daemon needs the processor to see the whole flood.
func TestFloodFromAdmittedHost(t *testing.T) {
	const (
		rounds      = 100_000 // each of garbage, a fresh REQ and a fresh ARP request
		memoryLimit = 128 << 20
		logLimit    = 200 // in each period
		logPeriod   = 10 * time.Second
	)
	hosts := lab.NewSwitch(t, lab.Link{}).AddHosts(4)
	a, b, c, late := hosts[0], hosts[1], hosts[2], hosts[3]
	start := time.Now()
	onA := a.Daemon(append(a.Flags(b.IPv4, c.IPv4, late.IPv4), "--log-level", "debug")...)
	b.Daemon(append(b.Flags(a.IPv4), "--max-rate", "100mbit")...)
	late.Daemon(late.Flags(a.IPv4)...)
	flooder := newNoisyHost(t, c, onA)
	stream := b.Stream(a, a.Overlay4)

	var latecomer sync.WaitGroup
	defer latecomer.Wait()
	pace := time.NewTicker(4 * time.Millisecond)
	defer pace.Stop()
	var receivedAtHalf int64
	for round := range rounds {
		if round%100 == 0 {
			<-pace.C
			flooder.confirm()
		}
		if round == rounds/2 {
			receivedAtHalf = stream.Received()
			latecomer.Go(func() {
				if err := late.Ping(a.Overlay4, 65520); err != nil {
					t.Errorf("a peer that connected during the flood: %v", err)
				}
			})
		}
		flooder.sendGarbage()
		flooder.sendREQ()
		flooder.sendARP()
	}
	served := stream.Received() - receivedAtHalf
	if err := stream.Stop(); err != nil || served < 1<<20 {
		t.Errorf("a connected peer moved %d bytes in the second half of the flood, error %v", served, err)
	}

	metrics := onA.Metrics()
	dropped := metrics.Sum("dropped_packets_total", "direction=receive")
	socketDrops := metrics.Sum("dropped_packets_total", "reason=socket_full")
	if dropped < rounds || socketDrops > rounds {
		t.Errorf("%v drops were counted, %v by the socket: want all the garbage, and most of the flood read", dropped, socketDrops)
	}
	_, peak := onA.Memory()
	lines := strings.Count(onA.Output(), "\n")
	t.Logf("peak %.1f MiB, %d log lines, %.0f drops (%.0f by the socket), %d bytes served", float64(peak)/(1<<20), lines, dropped, socketDrops, served)
	if peak > memoryLimit {
		t.Errorf("memory peaked at %d bytes, want under %d", peak, memoryLimit)
	}
	if n := len(onA.Connections(c.IPv4)); n > 4+4+64 {
		t.Errorf("the flooder holds %d connections, want at most 4 established, 4 half-open and 64 closing", n)
	}
	onA.Stop()
	most := logLimit * (1 + int(time.Since(start)/logPeriod))
	if lines > most || !strings.Contains(onA.Output(), "suppressed") {
		t.Errorf("%d log lines, want at most %d, and a count of those suppressed", lines, most)
	}
}
