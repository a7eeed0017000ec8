package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
)

// fileChange is the promised time for a change of the hosts file, with slack for a busy machine.
const fileChange = 2*time.Second + 2*time.Second

// A fileLab has hosts on a switch that share one hosts file.
type fileLab struct {
	t     *testing.T
	hosts []*lab.Host
	path  string
}

func newFileLab(t *testing.T, n int) *fileLab {
	return &fileLab{t: t, hosts: lab.NewSwitch(t, lab.Link{}).AddHosts(n), path: filepath.Join(t.TempDir(), "hosts.yaml")}
}

// fileEntry returns a dual-stack entry for a host. Each of more is a further line.
func fileEntry(h *lab.Host, more ...string) string {
	entry := fmt.Sprintf("  - name: %s\n    underlay: [%s]\n    addresses: [%s/24, \"%s/64\"]\n", entryName(h), h.IPv4, h.Overlay4, h.Overlay6)
	if len(more) == 0 {
		return entry
	}
	return entry + "    " + strings.Join(more, "\n    ") + "\n"
}

func entryName(h *lab.Host) string { return fmt.Sprint("node", h.IPv4.As4()[3]) }

func fileText(entries ...string) string { return "hosts:\n" + strings.Join(entries, "") }

// edit writes the file in place.
func (l *fileLab) edit(text string) { must(l.t, os.WriteFile(l.path, []byte(text), 0o644)) }

// replace renames a new file over the old one.
func (l *fileLab) replace(text string) {
	must(l.t, os.WriteFile(l.path+".new", []byte(text), 0o644))
	must(l.t, os.Rename(l.path+".new", l.path))
}

// relink makes the path a symbolic link to a new file.
func (l *fileLab) relink(text string) {
	must(l.t, os.Symlink(savedFile(l.t, text), l.path+".new"))
	must(l.t, os.Rename(l.path+".new", l.path))
}

func (l *fileLab) start(h *lab.Host, flags ...string) *lab.Daemon {
	return h.Daemon(append(flags, "--hosts-file", l.path)...)
}

// hostKeyPair returns the path of a new private key, and the line of an entry for its public key.
func hostKeyPair(t *testing.T, h *lab.Host) (path, line string) {
	private := newKey(t, h)
	pubkey := exec.Command(lab.Binary(t), "pubkey")
	pubkey.Stdin = strings.NewReader(private)
	public, err := pubkey.Output()
	must(t, err)
	return savedFile(t, private), "public_key: " + strings.TrimSpace(string(public))
}

func fileStatus(d *lab.Daemon) ipoib.HostsFileStatus {
	return *lab.StatusAs[ipoib.Status](d).Interfaces[0].HostsFile
}

// awaitFile waits until a daemon has a number of hosts in force, and an error with the given text or none.
func awaitFile(t *testing.T, d *lab.Daemon, hosts int, problem string) {
	t.Helper()
	lab.Eventually(t, fileChange, func() error {
		got := fileStatus(d)
		if got.Hosts != hosts || !strings.Contains(got.Error, problem) || problem == "" && got.Error != "" {
			return fmt.Errorf("got %+v, want %d hosts and the error %q", got, hosts, problem)
		}
		return nil
	})
}

func awaitReadiness(t *testing.T, h *lab.Host, want int) {
	t.Helper()
	lab.Eventually(t, patience, func() error {
		request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, "http://127.0.0.1:9791/readyz", nil)
		must(t, err)
		response, err := h.HTTP().Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if body, _ := io.ReadAll(response.Body); response.StatusCode != want {
			return fmt.Errorf("/readyz answers %d, want %d: %s", response.StatusCode, want, body)
		}
		return nil
	})
}

func TestHostsFileGivesAddressesPeersAndRoutes(t *testing.T) {
	t.Parallel()
	l := newFileLab(t, 3)
	a, b, c := l.hosts[0], l.hosts[1], l.hosts[2]
	l.edit(fileText(
		fileEntry(a, "subnets: [10.244.1.0/24]"),
		fileEntry(b, `subnets: [10.244.2.0/24, "fd02::/64", 10.9.0.0/16]`),
		// This host has no address in the others' subnet, and its gateway addresses lie in its own subnets.
		fmt.Sprintf("  - {name: far, underlay: %s, addresses: [10.244.3.1/32, \"fd03::1/128\"], subnets: [10.244.3.0/24, \"fd03::/64\", 10.9.0.0/16]}\n", c.IPv4)))
	b.IP("addr add 10.244.2.7/32 dev lo")
	b.IP("addr add fd02::7/128 dev lo")
	c.IP("addr add fd03::7/128 dev lo")
	onA := l.start(a)
	awaitReadiness(t, a, http.StatusOK) // The others' health does not count.
	l.start(b)
	l.start(c)

	for _, to := range []string{b.Overlay4.String(), b.Overlay6.String(), "10.244.2.7", "fd02::7", "10.244.3.1", "fd03::7"} {
		awaitEcho(t, a, netip.MustParseAddr(to), 100, patience)
	}
	if route := a.IP("route show 10.9.0.0/16"); strings.Count(route, "nexthop") != 2 {
		t.Errorf("a subnet under two hosts has the route %q", route)
	}
	if route := b.IP("route show 10.9.0.0/16") + a.IP("route show 10.244.1.0/24"); route != "" {
		t.Errorf("a host has a route to its own subnet: %s", route)
	}
	onA.AwaitOutput(`"name": "far"`, patience)
	if text := a.Run(lab.Binary(t), "status"); !strings.Contains(text, "peer far (192.0.2.3)") || !strings.Contains(text, fileStatus(onA).Hash) {
		t.Errorf("status lacks a peer's name or the file's hash:\n%s", text)
	}

	a.IP("link set ib0 down")
	awaitReadiness(t, a, http.StatusServiceUnavailable)
	a.IP("link set ib0 up")
	awaitReadiness(t, a, http.StatusOK)
	awaitEcho(t, a, netip.MustParseAddr("fd03::7"), 100, patience)
}

func TestHostsFileChangesApplyWithoutLoss(t *testing.T) {
	l := newFileLab(t, 3)
	a, b, c := l.hosts[0], l.hosts[1], l.hosts[2]
	two := fileText(fileEntry(a), fileEntry(b))
	three := two + fileEntry(c, "subnets: [10.244.3.0/24]")
	l.edit(two)
	onA := l.start(a)
	l.start(b)
	c.Daemon("--hosts-file", savedFile(t, three))
	awaitEcho(t, a, b.Overlay4, 100, patience)
	flow := a.SendUDP(b, b.Overlay4, 100, 200)

	for _, write := range []func(string){l.edit, l.replace, l.relink} {
		write(three)
		awaitFile(t, onA, 3, "")
		awaitEcho(t, a, c.Overlay4, 100, patience)
		if a.IP("route show 10.244.3.0/24") == "" {
			t.Error("the new host's subnet has no route")
		}
		write(two)
		awaitFile(t, onA, 2, "")
		if c.PingWithin(a.Overlay4, 100, 300*time.Millisecond) == nil || a.IP("route show 10.244.3.0/24") != "" {
			t.Error("the deleted host still gets an answer, or still has a route")
		}
	}
	if lost := flow.Stop().LostPercent(); lost > 0 {
		t.Errorf("the hosts that did not change lost %.2f %% of their packets", lost)
	}
	onA.AwaitOutput("+"+entryName(c), patience)
}

func TestBadHostsFileChangesNothing(t *testing.T) {
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	good := fileText(fileEntry(a), fileEntry(b, "subnets: 10.244.2.0/24"))
	l.edit(good)
	onA := l.start(a)
	b.Daemon("--hosts-file", savedFile(t, good))
	awaitEcho(t, a, b.Overlay4, 100, patience)
	hash := fileStatus(onA).Hash
	flow := a.SendUDP(b, b.Overlay4, 100, 200)

	for _, bad := range []struct{ text, problem string }{
		{strings.TrimSuffix(good, "/24\n"), "cut off"},
		{"", "lists no hosts"},
		{good + fileEntry(b), "line 9: name"},
		{fileText(fileEntry(b)), "this host has no entry"},
	} {
		l.edit(bad.text)
		awaitFile(t, onA, 2, bad.problem)
	}
	must(t, os.Remove(l.path))
	awaitFile(t, onA, 2, "no such file")
	for _, command := range []string{"status", "doctor"} {
		if text, _ := a.Try(lab.Binary(t), command); !strings.Contains(text, "no such file") {
			t.Errorf("%s does not show the error:\n%s", command, text)
		}
	}
	if metrics := onA.Metrics(); metrics.Sum("hosts_file_error") != 1 || metrics.Sum("hosts_file_info", "hash="+hash) != 1 {
		t.Error("the metrics do not show the error and the old hash")
	}
	l.edit(good)
	awaitFile(t, onA, 2, "")

	// The part that this writer has written is a valid file without b.
	writer, err := os.Create(l.path)
	must(t, err)
	_, err = writer.WriteString(fileText(fileEntry(a)))
	must(t, err)
	awaitFile(t, onA, 2, "still writing")
	onA.Signal(syscall.SIGHUP)
	onA.AwaitOutput("configuration reloaded", patience)
	time.Sleep(time.Second) // A reload must not forget the writer.
	awaitFile(t, onA, 2, "still writing")
	_, err = writer.WriteString(fileEntry(b))
	must(t, err)
	must(t, writer.Close())
	awaitFile(t, onA, 2, "")

	if lost := flow.Stop().LostPercent(); lost > 0 {
		t.Errorf("lost %.2f %% of the packets", lost)
	}
}

func TestHostMustFindItsEntry(t *testing.T) {
	t.Parallel()
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	keyA, publicA := hostKeyPair(t, a)
	keyB, publicB := hostKeyPair(t, b)
	otherKey, _ := hostKeyPair(t, b)
	both := fileText(fileEntry(b, publicB), fileEntry(a, publicA))
	for _, c := range []struct{ file, key, want string }{
		{fileText(fileEntry(b)), "none", "line 2: this host has no entry"},
		{both, otherKey, "line 6: node1 is this host, but its public_key does not match"},
		{both, keyB, "line 6: node1 is this host, but its private key is that of node2 on line 2"},
		{both, "none", "line 6: node1 is this host and has a public_key"},
		{fileText(fileEntry(b, publicB), fileEntry(a)), "none", "line 2: node2 has a public_key, but this host has no key"},
	} {
		l.edit(c.file)
		p := a.Start(lab.Binary(t), "--hosts-file", l.path, "--host-key-file", c.key)
		if code := p.Wait(patience); code != 1 || !strings.Contains(p.Output(), c.want) {
			t.Errorf("exit code %d and %q, want 1 and %q", code, p.Output(), c.want)
		}
	}

	l.edit(fileText(fileEntry(b, publicB)))
	a.Run(lab.Binary(t), "check", "--hosts-file", l.path)
	b.Run(lab.Binary(t), "check", "--hosts-file", l.path, "--host-key-file", keyB)
	if text, err := b.Try(lab.Binary(t), "check", "--hosts-file", l.path, "--host-key-file", keyA); err == nil {
		t.Errorf("check accepts another host's key:\n%s", text)
	}
}

func TestHostWaitsForItsUnderlayAddress(t *testing.T) {
	t.Parallel()
	l := newFileLab(t, 2)
	a, b := l.hosts[0], l.hosts[1]
	l.edit(fileText(fileEntry(a), fileEntry(b)))
	l.start(b)
	a.IP("addr flush dev eth0")
	l.start(a)
	awaitReadiness(t, a, http.StatusServiceUnavailable)

	a.IP("addr add %s/24 dev eth0", a.IPv4)
	awaitReadiness(t, a, http.StatusOK)
	awaitEcho(t, a, b.Overlay4, 100, patience)

	a.IP("addr flush dev eth0")
	time.Sleep(500 * time.Millisecond)
	if !strings.Contains(a.IP("addr show dev ib0"), a.Overlay4.String()) {
		t.Error("the host lost its entry with its underlay address")
	}
}
