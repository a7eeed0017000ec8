package e2e

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
)

// A route is two containers, each behind a host with a daemon.
type route struct {
	t        *testing.T
	onA, onB *lab.Daemon
	from, to *lab.Host
}

// newRoute builds a route whose last hop is the given link. The flags are for the daemon at that
// end.
func newRoute(t *testing.T, last lab.Link, flags ...string) route {
	t.Helper()
	a, b := lab.Pair(t, lab.Link{})
	return routeThrough(t, a.Daemon(dualStack(a, peerFlags(b)...)...), b.Daemon(append(dualStack(b, flags...), peerFlags(a)...)...), last)
}

func routeThrough(t *testing.T, onA, onB *lab.Daemon, last lab.Link) route {
	t.Helper()
	r := route{t: t, onA: onA, onB: onB}
	r.from, r.to = lab.Containers(onA.Host, onB.Host, lab.Link{}, last)
	for _, addr := range r.targets() {
		lab.Eventually(t, patience, func() error { return r.from.PingWithin(addr, 100, 200*time.Millisecond) })
	}
	return r
}

func (r route) targets() []netip.Addr { return []netip.Addr{r.to.IPv4, r.to.IPv6} }

// countGSOPackets counts the packets that a daemon writes to ib0 which are longer than a
// container's MTU.
func countGSOPackets(d *lab.Daemon, match string) *lab.Rule {
	return d.Host.Filter("iifname ib0 meta length > 1500 "+match, "")
}

func kernelCount(h *lab.Host, names ...string) (sum int) {
	for line := range strings.Lines(h.Run("nstat", append([]string{"--ignore", "--noupdate", "--zeros"}, names...)...)) {
		if fields := strings.Fields(line); len(fields) == 3 {
			n, _ := strconv.Atoi(fields[1])
			sum += n
		}
	}
	return sum
}

func (r route) wantNoDamage() {
	r.t.Helper()
	for _, h := range []*lab.Host{r.onB.Host, r.to} {
		if n := kernelCount(h, "*CsumErrors", "Ip*InHdrErrors", "Ip*InTruncatedPkts"); n != 0 {
			r.t.Errorf("%s received %d damaged packets", h.Name, n)
		}
	}
	if n := dropped(r.onA, "transmit", "malformed") + dropped(r.onB, "receive", "bad_offload") + dropped(r.onB, "receive", "tun_write"); n != 0 {
		r.t.Errorf("the daemons or their kernels refused %d packets", n)
	}
}

// carry sends hashed TCP and UDP in both IP versions.
func (r route) carry() {
	r.t.Helper()
	for _, addr := range r.targets() {
		must(r.t, r.from.Transfer(r.to, addr, 2<<20))
		sendSegments(r.t, r.from, r.to, addr, 900, 40*900+1)
	}
	r.wantNoDamage()
}

// sendSegments sends one UDP GSO packet, and requires each of its datagrams to arrive intact and
// in order.
func sendSegments(t *testing.T, from, to *lab.Host, addr netip.Addr, segment, total int) {
	t.Helper()
	in := to.ListenUDP(addr, 0)
	data := make([]byte, total)
	_, _ = rand.Read(data)
	must(t, in.SetReadBuffer(1<<20))
	out := from.ListenUDP(netip.Addr{}, 0)
	raw, err := out.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, segment) }))
	must(t, err)
	_, err = out.WriteToUDPAddrPort(data, addressOf(in))
	must(t, err)
	for want := range slices.Chunk(data, segment) {
		if got := readUDP(t, in); sha256.Sum256(got) != sha256.Sum256(want) {
			t.Fatalf("%v received %d bytes that are not the next %d", addr, len(got), len(want))
		}
	}
}

func messagesSent(d *lab.Daemon) uint64 {
	return lab.StatusAs[ipoib.Status](d).Interfaces[0].Counters.RC.MessagesSent
}

func TestGSOPacketsCrossWhole(t *testing.T) {
	t.Parallel()
	// On a link without offloads, the far kernel segments the packets and computes their checksums,
	// and the container verifies them.
	for name, last := range map[string]lab.Link{"to the end": {}, "up to a link without offloads": {NoOffloads: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRoute(t, last)
			kernel := kernelUDPGSO(t)
			for _, addr := range r.targets() {
				const size = 8 << 20
				before := messagesSent(r.onA)
				must(t, r.from.Transfer(r.to, addr, size))
				if n := messagesSent(r.onA) - before; n > size/1500/2 {
					t.Errorf("%v: %d messages carried %d segments", addr, n, size/1500)
				}
				headers := 40 + 8
				if addr.Is4() {
					headers = 20 + 8
				}
				for _, c := range []struct {
					from           *lab.Host
					segment, total int
				}{
					{r.from, 1400, 30_000},
					{r.from, 100, 12_000},                // more segments than one message may have
					{r.onA.Host, 1400, 0xffff - headers}, // more bytes than one message may have
				} {
					before = messagesSent(r.onA)
					sendSegments(t, c.from, r.to, addr, c.segment, c.total)
					if n := int(messagesSent(r.onA) - before); (n <= c.total/c.segment/2) != kernel.read {
						t.Errorf("%v: %d messages for %d bytes in segments of %d", addr, n, c.total, c.segment)
					}
				}
			}
			r.wantNoDamage()
		})
	}
}

func TestGSOPacketsCrossUnderAKey(t *testing.T) {
	t.Parallel()
	a, b := lab.Pair(t, lab.Link{})
	key := savedFile(t, newKey(t, a))
	start := func(h, peer *lab.Host) *lab.Daemon {
		return h.Daemon(append(dualStack(h, "--key-file", key), peerFlags(peer)...)...)
	}
	r := routeThrough(t, start(a, b), start(b, a), lab.Link{NoOffloads: true})
	r.carry()
	before := messagesSent(r.onA)
	sendSegments(t, r.from, r.to, r.to.IPv4, 1400, 60_000)
	if n := messagesSent(r.onA) - before; (n <= 20) != kernelUDPGSO(t).read {
		t.Errorf("%d messages carried 43 segments", n)
	}
}

func TestADatagramPeerGetsSegments(t *testing.T) {
	t.Parallel()
	r := newRoute(t, lab.Link{NoOffloads: true}, "--mode", "datagram", "--mtu", "1500")
	joined := countGSOPackets(r.onB, "")
	r.carry()
	if joined.Packets() == 0 {
		t.Error("the receiver joined no segments")
	}
}

func TestMTULimitsSegmentsAndNotGSOPackets(t *testing.T) {
	t.Parallel()
	for name, narrow := range map[string]func(*testing.T) route{
		"for the peer": func(t *testing.T) route { return newRoute(t, lab.Link{NoOffloads: true}, "--mtu", "1300") },
		"for a later link": func(t *testing.T) route {
			r := newRoute(t, lab.Link{NoOffloads: true})
			for _, addr := range r.targets() {
				r.onB.Host.IP("route add %s dev veth0 mtu lock 1300", addr)
			}
			return r
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := narrow(t)
			whole := countGSOPackets(r.onB, "")
			for _, addr := range r.targets() {
				sendSegments(t, r.from, r.to, addr, 1200, 30_000)
				if out := r.from.IP("route get %s", addr); strings.Contains(out, "mtu") {
					t.Errorf("segments that fit caused an ICMP error: %s", out)
				}
			}
			want := 0
			if kernelUDPGSO(t).written {
				want = 2
			}
			if n := whole.Packets(); n != want {
				t.Errorf("%d GSO packets arrived whole, want %d", n, want)
			}
			r.carry()
			for _, addr := range r.targets() {
				if out := r.from.IP("route get %s", addr); !strings.Contains(out, "mtu 1300") {
					t.Errorf("the sender has not learnt the MTU: %s", out)
				}
			}
		})
	}
}

func TestSegmentsWithoutDFAreFragmented(t *testing.T) {
	t.Parallel()
	r := newRoute(t, lab.Link{NoOffloads: true}, "--mtu", "1300")
	r.from.Sysctl("net.ipv4.ip_no_pmtu_disc", "1")
	sendSegments(t, r.from, r.to, r.to.IPv4, 1400, 10*1400+50)
	if n := kernelCount(r.to, "IpReasmOKs"); n != 10 {
		t.Errorf("%d datagrams came in fragments, want 10", n)
	}
	must(t, r.from.Transfer(r.to, r.to.IPv4, 2<<20))
	r.wantNoDamage()
}

func TestECNSurvivesInGSOPackets(t *testing.T) {
	t.Parallel()
	// With some kernels, nft's own "ip6 ecn set" changes nothing.
	setCE := map[string]string{"ip": "ip ecn set ce", "ip6": "@nh,0,32 set @nh,0,32 | 0x300000"}
	for version, pick := range underlays {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			r := newRoute(t, lab.Link{NoOffloads: true})
			for _, h := range []*lab.Host{r.from, r.to} {
				h.Sysctl("net.ipv4.tcp_ecn", "1")
			}
			ip := map[string]string{"IPv4": "ip", "IPv6": "ip6"}[version]
			r.from.IP("route replace %s via %s congctl reno", pick(r.to), pick(r.from).Prev()) // BBR ignores marks
			marked := r.onA.Host.Filter(fmt.Sprintf("iifname veth0 meta length > 3000 %s ecn ect0 %s", ip, lab.Every(10)), setCE[ip])
			seen := r.to.Filter(ip+" ecn ce", "")
			reduced := r.to.Filter("tcp flags & (cwr | syn) == cwr", "")
			sent := r.onA.Host.Filter("iifname veth0 tcp flags & (cwr | syn) == cwr", "")
			whole := countGSOPackets(r.onB, ip+" ecn ce")
			must(t, r.from.Transfer(r.to, pick(r.to), 8<<20))
			if m, w, s := marked.Packets(), whole.Packets(), seen.Packets(); w == 0 || w < m/2 || s < 3*w {
				t.Errorf("%d GSO packets were marked, and %d arrived whole and marked, as %d segments", m, w, s)
			}
			if s, got := sent.Packets(), reduced.Packets(); got == 0 || got > s {
				t.Errorf("CWR was sent %d times and received %d times", s, got)
			}
			r.wantNoDamage()
		})
	}
}

func TestVXLANInsideTheTunnel(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		outer   func(*lab.Host) netip.Addr
		options string
		joined  bool
	}{
		"IPv4":                  {func(h *lab.Host) netip.Addr { return h.Overlay4 }, "udpcsum", true},
		"IPv4 without checksum": {func(h *lab.Host) netip.Addr { return h.Overlay4 }, "noudpcsum", false},
		"IPv6":                  {func(h *lab.Host) netip.Addr { return h.Overlay6 }, "", true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := lab.Pair(t, lab.Link{})
			onA := a.Daemon(dualStack(a, peerFlags(b)...)...)
			onB := b.Daemon(dualStack(b, peerFlags(a)...)...)
			for h, other := range map[*lab.Host]*lab.Host{a: b, b: a} {
				h.IP("link add vx0 up mtu 1500 type vxlan id 1 dstport 4789 local %s remote %s %s", c.outer(h), c.outer(other), c.options)
			}
			for i, h := range []*lab.Host{a, b} { // The routes to the containers then lead through it.
				h.Overlay4 = netip.AddrFrom4([4]byte{198, 18, 0, byte(1 + i)})
				h.Overlay6 = netip.MustParseAddr(fmt.Sprintf("2001:db8:e::%d", 1+i))
				h.IP("address add %s/24 dev vx0", h.Overlay4)
				h.IP("address add %s/64 dev vx0 nodad", h.Overlay6)
			}
			inside := b.Filter("iifname ib0 udp dport 4789", "")
			routeThrough(t, onA, onB, lab.Link{NoOffloads: true}).carry()
			if inside.Packets() == 0 {
				t.Error("no VXLAN packet crossed")
			}
			joined := c.joined && kernelUDPGSO(t).tunnels
			if n, segments := messagesSent(onA), uint64(4<<20/1500); (n < segments) != joined {
				t.Errorf("%d messages carried some %d segments", n, segments)
			}
		})
	}
}

func TestOffloadsTurnedOffByEthtool(t *testing.T) {
	t.Parallel()
	r := newRoute(t, lab.Link{NoOffloads: true})
	stream := r.from.Stream(r.to, r.to.IPv4)
	r.onA.Host.DisableOffloads("ib0")
	r.carry()
	must(t, stream.Stop())
}
