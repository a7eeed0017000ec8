package main

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"ipoibd/ipoib"
	"ipoibd/rc"
	"ipoibd/roce"
)

func TestStatusOfATroubledLink(t *testing.T) {
	addr := netip.MustParseAddr
	status := ipoib.Status{
		GIDs: []ipoib.GIDStatus{
			{Index: 0, Address: addr("203.0.113.1"), Device: "eth1"},
			{Index: 1, Address: addr("192.0.2.1"), Device: "eth0.7", VLAN: 7, LinkMTU: 9000, PathMTU: 4096},
		},
		Interfaces: []ipoib.InterfaceStatus{{
			Name: "ib0", LinkAddr: "80:01", MTU: 65520, Mode: ipoib.ModeConnected, State: ipoib.StateActive,
			PKey: 0x800a, QKey: 0xb1b, GIDs: []roce.GIDIndex{1},
			Addresses:  []netip.Prefix{netip.MustParsePrefix("198.51.100.1/24")},
			Duplicates: []ipoib.AddressStatus{{Address: addr("198.51.100.1"), Peer: addr("192.0.2.3")}},
			Neighbors:  []ipoib.AddressStatus{{Address: addr("198.51.100.2"), Peer: addr("192.0.2.2")}, {Address: addr("198.51.100.9")}},
			Counters: ipoib.Counters{
				Port:  ipoib.PortCounters{BytesReceived: 1000, BytesTransmitted: 3 << 29, PacketsTransmitted: 400},
				RC:    rc.Counters{Retransmitted: 4, CNPsHandled: 2},
				Drops: []ipoib.Drop{{Direction: "receive", Reason: "icrc", Packets: 3}, {Direction: "transmit", Reason: "too_big"}},
			},
			Peers: []ipoib.PeerStatus{{
				Address: addr("192.0.2.2"), LinkAddr: "80:02", Up: true, SilentSeconds: new(3.2),
				Mode: ipoib.ModeConnected, MTU: 9000, PathMTU: 1024, CrossingsWon: 1,
				Connections: []ipoib.ConnectionStatus{
					{State: "established", LocalQPN: 0x40010, RemoteQPN: 0x52, MTU: 9000, PathMTU: 1024, RTTSeconds: 85e-6, Rate: 200 * rc.Mbit},
					{State: "connecting", Lane: 1, LocalQPN: 0x40021},
				},
			}, {
				Address: addr("192.0.2.3"), SilentSeconds: new(75.0), LastError: "rejected\x1b[2J",
			}},
		}, {
			Name: "ib1", MTU: 1280, Mode: ipoib.ModeDatagram, State: ipoib.StateInit, PKey: 0xb, QKey: 0xb1b,
		}},
	}
	const want = `interface ib0: active
  addresses:    198.51.100.1/24
  duplicate:    198.51.100.1 is also claimed by 192.0.2.3
  link:         connected mode, MTU 65520, P_Key 0x800a, Q_Key 0xb1b
  link address: 80:01
  GID 1:        192.0.2.1 on eth0.7 (VLAN 7), link MTU 9000, path MTU 4096
  resolving:    198.51.100.9
  transfer:     1000 B received, 1.5 GiB sent, 4 of 400 packets resent
  congestion:   0 CE marks seen, 0 CNPs sent, 2 received
  dropped in:   3 icrc

peer 192.0.2.2: up, heard 3s ago
  neighbors:    198.51.100.2
  link:         connected mode, MTU 9000, path MTU 1024
  link address: 80:02
  lane 0:       established, QPN 0x040010 to 0x000052, RTT 85 us, limited to 200.0 Mbit/s, plain RC
  lane 1:       connecting, QPN 0x040021
  crossed REQs: 1 won, 0 lost

peer 192.0.2.3: down, silent for 1m15s
  last error:   rejected?[2J

interface ib1: init, waiting for an underlay address
  link:         datagram mode, MTU 1280, P_Key 0x000b, Q_Key 0xb1b
  transfer:     0 B received, 0 B sent
`
	if diff := cmp.Diff(want, formatStatus(status, false)); diff != "" {
		t.Error(diff)
	}
}
