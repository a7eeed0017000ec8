package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/secure"
	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
)

func awaitVerified(t *testing.T, d *lab.Daemon, peer *lab.Host) {
	t.Helper()
	lab.Eventually(t, patience, func() error {
		if p := peerOf(t, d, peer.IPv4); !p.Verified {
			return fmt.Errorf("%s has not proved its key: %+v", peer.Name, p)
		}
		return nil
	})
}

func TestHostsFileExpelsAHostByItsKey(t *testing.T) {
	l := newFileLab(t, 3)
	a, b, c := l.hosts[0], l.hosts[1], l.hosts[2]
	keyA, publicA := hostKeyPair(t, a)
	keyB, publicB := hostKeyPair(t, b)
	keyC, publicC := hostKeyPair(t, c)
	_, otherPublic := hostKeyPair(t, c)
	two := fileText(fileEntry(a, publicA), fileEntry(b, publicB))
	three := two + fileEntry(c, publicC)
	l.edit(three)
	onA := l.start(a, "--host-key-file", keyA)
	l.start(b, "--host-key-file", keyB)
	c.Daemon("--hosts-file", savedFile(t, three), "--host-key-file", keyC) // It never learns of a change.
	awaitEcho(t, a, b.Overlay4, 100, patience)
	flow := a.SendUDP(b, b.Overlay4, 100, 200)

	for _, without := range []string{two + fileEntry(c, otherPublic), two} {
		l.replace(three)
		awaitEcho(t, c, a.Overlay4, 100, patience)
		awaitVerified(t, onA, c)
		l.replace(without)
		lab.Eventually(t, 5*time.Second, func() error {
			if c.PingWithin(a.Overlay4, 100, 300*time.Millisecond) == nil {
				return fmt.Errorf("%s still gets an answer", c.Name)
			}
			return nil
		})
	}
	if lost := flow.Stop().LostPercent(); lost > 0 {
		t.Errorf("the other hosts lost %.2f %% of their packets", lost)
	}
}

func TestProbeTakesItsPeerAndKeysFromTheHostsFile(t *testing.T) {
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	keyA, publicA := hostKeyPair(t, a)
	keyB, publicB := hostKeyPair(t, b)
	l.edit(fileText(fileEntry(a, publicA), fileEntry(b, publicB)))
	l.start(b, "--host-key-file", keyB)

	probe := []string{"probe", "--hosts-file", l.path, "--host-key-file", keyA}
	a.Run(lab.Binary(t), append(probe, b.Overlay4.String())...)
	a.Run(lab.Binary(t), append(probe, "--peer", b.IPv4.String(), b.Overlay6.String())...)
}

// This follows the steps in the manual.
func TestHostsFileMigrationByReloadLosesNothing(t *testing.T) {
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	clusterKey := "key_file: " + savedFile(t, newKey(t, a)) + "\n"
	var configs, hostKeys, entries []string
	var daemons []*lab.Daemon
	for _, h := range l.hosts {
		key, public := hostKeyPair(t, h)
		hostKeys = append(hostKeys, fmt.Sprintf("hosts_file: %s\nhost_key_file: %s\n", l.path, key))
		entries = append(entries, fileEntry(h, public))
		config := savedFile(t, fmt.Sprintf("%speers: [%s, %s]\ninterfaces: [{addresses: %s/24}]", clusterKey, a.IPv4, b.IPv4, h.Overlay4))
		configs = append(configs, config)
		daemons = append(daemons, h.Daemon("--config", config))
	}
	reload := func(n int, text string) {
		before := strings.Count(daemons[n].Output(), "configuration reloaded")
		must(t, os.WriteFile(configs[n], []byte(text), 0o600))
		daemons[n].Signal(syscall.SIGHUP)
		lab.Eventually(t, patience, func() error {
			if strings.Count(daemons[n].Output(), "configuration reloaded") == before {
				return fmt.Errorf("no reload:\n%s", daemons[n].Output())
			}
			return nil
		})
		time.Sleep(300 * time.Millisecond) // Traffic must flow between the steps too.
	}
	awaitEcho(t, a, b.Overlay4, 100, patience)
	flows := []*lab.UDPFlow{a.SendUDP(b, b.Overlay4, 100, 200), b.SendUDP(a, a.Overlay4, 100, 200)}

	l.edit(fileText(fileEntry(a), fileEntry(b)))
	for n := range daemons {
		reload(n, clusterKey+hostKeys[n])
	}
	l.replace(fileText(entries...))
	awaitVerified(t, daemons[0], b)
	awaitVerified(t, daemons[1], a)
	for n := range daemons {
		reload(n, hostKeys[n])
	}
	time.Sleep(6 * time.Second) // Sessions under the cluster key have ended by now.

	for n, d := range daemons {
		if s := lab.StatusAs[ipoib.Status](d); len(s.Keys)+len(s.RestartNeeded) > 0 || s.Encryption != "require" {
			t.Errorf("%s has %+v, and encryption %s", d.Host.Name, s.DaemonStatus, s.Encryption)
		}
		if lost := flows[n].Stop().LostPercent(); lost > 0 {
			t.Errorf("%s lost %.2f %% of its packets", d.Host.Name, lost)
		}
	}
}

func TestHostsFileSubnetsAreProtectedAndStillUsable(t *testing.T) {
	l := newFileLab(t, 3)
	a, b, stranger := l.hosts[0], l.hosts[1], l.hosts[2]
	inA := a.Container(lab.Link{})
	inB := b.Container(lab.Link{})
	keyA, publicA := hostKeyPair(t, a)
	keyB, publicB := hostKeyPair(t, b)
	subnetOf := func(container *lab.Host) netip.Prefix { return netip.PrefixFrom(container.IPv4, 30).Masked() }
	l.edit(fileText(fileEntry(a, publicA, fmt.Sprint("subnets: ", subnetOf(inA))), fileEntry(b, publicB, fmt.Sprint("subnets: ", subnetOf(inB)))))
	a.IP("route add default via %s", stranger.IPv4)
	stranger.IP("route add %s via %s", subnetOf(inA), a.IPv4)
	// Port 7777 of a's underlay address leads to a container, as a NodePort does.
	forwardTo := func(container *lab.Host) {
		a.Run("nft", fmt.Sprintf(`add table ip nat; delete table ip nat; table ip nat {
			chain in { type nat hook prerouting priority -100; ip daddr %s udp dport 7777 dnat to %s; }
			chain out { type nat hook postrouting priority 100; oifname eth0 ip saddr %s masquerade; oifname ib0 ct status dnat masquerade; }
		}`, a.IPv4, container.IPv4, subnetOf(inA)))
	}
	onA := l.start(a, "--host-key-file", keyA)
	l.start(b, "--host-key-file", keyB)

	awaitEcho(t, inA, inB.IPv4, 100, patience)
	for _, container := range []*lab.Host{inA, inB} {
		forwardTo(container)
		if !reaches(t, stranger, stranger.IPv4, a.IPv4, container, "input") {
			t.Errorf("the forwarded port does not lead to %s", container.Name)
		}
	}
	awaitEcho(t, inA, stranger.IPv4, 100, patience)
	if reaches(t, stranger, stranger.IPv4, inA.IPv4, inA, "input") {
		t.Error("a stranger gets into this host's own subnet")
	}
	onA.Kill()
	if reaches(t, inA, netip.Addr{}, inB.IPv4, stranger, "prerouting") {
		t.Error("with the daemon down, packets for another host's subnet follow the default route")
	}
}

func TestLargestHostsFileChangesOnlyWhatDiffers(t *testing.T) {
	const hosts = 4096
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	keyA, publicA := hostKeyPair(t, a)
	keyB, publicB := hostKeyPair(t, b)
	entries := []string{fileEntry(a, publicA), fileEntry(b, publicB)}
	for n := len(entries); n < hosts; n++ {
		high, low := byte(n>>8), byte(n)
		entries = append(entries, fmt.Sprintf("  - {name: h%d, underlay: 172.16.%d.%d, addresses: 100.64.%[2]d.%[3]d/16, subnets: 10.%[2]d.%[3]d.0/24, public_key: %s}\n",
			n, high, low, secure.PublicKey{9, high, low}))
	}
	a.IP("route add 172.16.0.0/16 via %s", b.IPv4) // b does not forward, so these hosts are silent.
	l.edit(fileText(entries[:hosts-1]...))
	b.Daemon("--hosts-file", savedFile(t, fileText(entries[:2]...)), "--host-key-file", keyB)
	began := time.Now()
	onA := l.start(a, "--host-key-file", keyA)
	awaitReadiness(t, a, http.StatusOK)
	t.Logf("ready after %v", time.Since(began))
	awaitEcho(t, a, b.Overlay4, 100, patience)

	monitor := a.Start("ip", "-4", "monitor", "route")
	began = time.Now()
	l.replace(fileText(entries...))
	onA.AwaitOutput("+h4095", patience)
	monitor.AwaitOutput("10.15.255.0/24 via 100.64.15.255", patience)
	t.Logf("the new route came after %v", time.Since(began))
	time.Sleep(time.Second)
	// The new host has a route to its address, one to its subnet, and an unreachable one behind that.
	if changes := strings.Count(monitor.Output(), "\n"); changes != 3 {
		t.Errorf("one more host made %d changes to the routes:\n%.1000s", changes, monitor.Output())
	}

	a.IP("route flush 10.7.7.0/24")
	lab.Eventually(t, patience, func() error {
		if routes := a.IP("route show 10.7.7.0/24"); !strings.Contains(routes, "via") || !strings.Contains(routes, "unreachable") {
			return fmt.Errorf("the subnet's two routes are not back: %q", routes)
		}
		return nil
	})
	awaitEcho(t, a, b.Overlay4, 100, patience)
}

func TestSettingsThatTheHostsFileDefeatsAreReported(t *testing.T) {
	t.Parallel()
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	keyA, publicA := hostKeyPair(t, a)
	_, publicB := hostKeyPair(t, b)
	l.edit(fileText(fileEntry(a, "allowed_ips: 10.8.0.0/24"), fileEntry(b)))
	onA := a.Daemon("--config", savedFile(t, fmt.Sprintf(`
key_file: %s
host_key_file: %s
interfaces:
  - {name: ib0, hosts_file: %s, addresses: [%s/24, 10.8.0.1/24, 10.9.0.1/24]}
  - {name: ib1, pkey: 0x8001, bind: eth0, addresses: 10.7.0.1/24}
`, savedFile(t, newKey(t, a)), keyA, l.path, a.Overlay4)))
	onA.AwaitOutput("ib0: "+l.path+": line 2: the entry of node1 lacks the configured address 10.9.0.1", patience)
	if log := onA.Output(); strings.Count(log, "lacks the configured address") != 1 || strings.Contains(log, "multicast group") {
		t.Errorf("settings that work are reported too:\n%s", log)
	}

	l.replace(fileText(fileEntry(a, publicA), fileEntry(b, publicB)))
	onA.AwaitOutput("ib1: 192.0.2.1 has a public key, so it cannot send to a multicast group", patience)
}
