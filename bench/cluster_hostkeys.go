package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"ipoibd/internal/secure"
	"ipoibd/internal/testkit/lab"
)

const hostKeyFlag = "--host-key-file"

// joinByHostKeys starts ipoibd on all the hosts at once, with one hosts file and
// a host key for each.
func (t *trial) joinByHostKeys(hosts []*lab.Host) []*lab.Daemon {
	keyFile := func(h *lab.Host) string { return filepath.Join(t.tempDir(), h.Name+".key") }
	text := []byte("hosts:\n")
	for _, h := range hosts {
		private := []byte(secure.GenerateKey())
		t.check(os.WriteFile(keyFile(h), private, 0o600))
		keys, err := secure.ParseKeys(private)
		t.check(err)
		text = fmt.Appendf(text, "  - {name: %s, underlay: [%s], addresses: [%s/24], public_key: %q}\n", h.Name, h.IPv4, h.Overlay4, keys[0].Public())
	}
	hostsFile := filepath.Join(t.tempDir(), "hosts.yaml")
	t.check(os.WriteFile(hostsFile, text, 0o600))
	return lab.StartDaemonsWith(*t.contender.binary, hosts, func(h *lab.Host) []string {
		return slices.Concat([]string{"--hosts-file", hostsFile, hostKeyFlag, keyFile(h)}, t.flags)
	})
}

// hostKeyStream compares the two kinds of key in one trial. They differ in the handshake,
// and in the check of each packet's addresses that comes with a hosts file.
func hostKeyStream() scenario {
	const name, reference = "hostkey-tcp-1500", "hostkey-cluster-key"
	return scenario{
		name: name,
		rows: []row{
			{name: name, title: "One TCP stream with a hosts file and host keys", unit: "Gbit/s",
				targets: []target{{atLeast: 0.97, versus: ipoibd, onRow: reference}}},
			{name: reference, title: "The same with a peer list and a cluster key", unit: "Gbit/s"},
		},
		contenders: []string{ipoibd},
		needsFlag:  hostKeyFlag,
		run: func(t *trial) {
			a, b := lab.Pair(t, lab.Link{})
			t.joinByHostKeys([]*lab.Host{a, b})
			t.awaitPing(&network{address: overlay}, a, b)
			t.record(name, t.iperf(a, b, b.Overlay4).wait().Rate/1e9)

			t.useKey()
			a, b = lab.Pair(t, lab.Link{})
			t.connect(b, a)
			t.record(reference, t.iperf(a, b, b.Overlay4).wait().Rate/1e9)
		},
	}
}
