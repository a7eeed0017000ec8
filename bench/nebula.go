package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"ipoibd/internal/testkit/lab"
)

const (
	nebulaPort = 4242

	// containerRange has the addresses of the containers behind all hosts.
	containerRange = "203.0.113.0/24"

	// nebulaOverhead is the length of the IPv4, UDP and nebula headers and the GCM tag.
	nebulaOverhead = 20 + 8 + 16 + 16
)

// nebulaConfig turns on the offloads of recent versions. Older ones ignore those keys.
// The TUN's queue is as long as ipoibd's.
const nebulaConfig = `
pki: {ca: ca.crt, cert: %[1]s.crt, key: %[1]s.key}
static_host_map: {%[2]s}
listen: {host: 0.0.0.0, port: %[3]d, udp_offloads: true, read_buffer: 16777216, write_buffer: 16777216}
tun: {dev: nebula0, mtu: %[4]d, use_offloads: true, tx_queue: 2048, unsafe_routes: [%[5]s]}
cipher: aes
firewall:
  inbound: [{port: any, proto: any, host: any, local_cidr: 0.0.0.0/0}]
  outbound: [{port: any, proto: any, host: any, local_cidr: 0.0.0.0/0}]
`

// A nebulaDir is the absolute path of the directory that holds nebula and
// nebula-cert. If it is empty, they are looked up in PATH.
type nebulaDir string

func (d nebulaDir) command(name string, args ...string) *exec.Cmd {
	return exec.Command(filepath.Join(string(d), name), args...)
}

// find checks that both programs can be run.
func (d nebulaDir) find() error {
	err := errors.Join(d.command("nebula", "-version").Run(), d.command("nebula-cert", "-version").Run())
	if err != nil {
		return fmt.Errorf("%w; install Debian's nebula package, or name a directory with -nebula", err)
	}
	return nil
}

func (d nebulaDir) join(t *trial, n *network, h *lab.Host, peers []*lab.Host) {
	nebulaCert := func(args ...string) {
		cmd := d.command("nebula-cert", args...)
		cmd.Dir = t.tempDir()
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", cmd, err, out)
		}
	}
	if len(n.processes) == 0 {
		nebulaCert("ca", "-name", "bench")
	}
	nebulaCert("sign", "-name", h.Name, "-ip", h.Overlay4.String()+"/24", "-subnets", containerRange)

	var hostMap []string
	for _, peer := range peers {
		hostMap = append(hostMap, fmt.Sprintf(`"%s": ["%s:%d"]`, peer.Overlay4, peer.IPv4, nebulaPort))
	}
	route := ""
	if len(peers) == 1 {
		route = fmt.Sprintf("{route: %s, via: %s}", containerRange, peers[0].Overlay4)
	}
	config := fmt.Appendf(nil, nebulaConfig, h.Name, strings.Join(hostMap, ", "), nebulaPort, t.linkMTU(h)-nebulaOverhead, route)
	path := filepath.Join(t.tempDir(), h.Name+".yaml")
	t.check(os.WriteFile(path, config, 0o600))

	cmd := d.command("nebula", "-config", path)
	cmd.Dir = t.tempDir()
	p := h.StartCommand(cmd)
	p.AwaitOutput("Nebula interface is active", 10*time.Second)
	n.processes = append(n.processes, p)
}
