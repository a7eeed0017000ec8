package lab

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"time"
)

// A Daemon is a running ipoibd. The test fails if it crashes.
type Daemon struct {
	*Process
	Host *Host
}

var (
	crashReport   = regexp.MustCompile(`(?ms)^(panic: |fatal error: |WARNING: DATA RACE).*`)
	controlSocket = regexp.MustCompile(`@ipoibd/(exporter-)?status/`)
)

// Daemon starts ipoibd with just these arguments, and waits until it answers.
func (h *Host) Daemon(args ...string) *Daemon {
	h.t.Helper()
	return h.DaemonCommand(exec.Command(Binary(h.t), args...))
}

// DaemonCommand is Daemon for another binary, environment or user.
func (h *Host) DaemonCommand(cmd *exec.Cmd) *Daemon {
	h.t.Helper()
	d := h.StartDaemon(cmd)
	Eventually(h.t, 20*time.Second, func() error {
		if !d.Running() {
			h.t.Fatalf("%v: %v", d, cmd.ProcessState)
		}
		if !d.hasControlSocket() {
			return fmt.Errorf("%v has no control socket", d)
		}
		_, err := h.Try(Binary(h.t), "status", "--json")
		return err
	})
	return d
}

// hasControlSocket reports whether the daemon's network namespace has a control socket.
// That is much cheaper to find out than by running the status command.
func (d *Daemon) hasControlSocket() bool {
	sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", d.PID()))
	return controlSocket.Match(sockets)
}

// StartDaemon is DaemonCommand without the wait, so that many daemons can start at once.
func (h *Host) StartDaemon(cmd *exec.Cmd) *Daemon {
	h.t.Helper()
	p := h.StartCommand(cmd)
	h.t.Cleanup(func() {
		if crash := crashReport.FindString(p.Output()); crash != "" {
			h.t.Errorf("%v crashed: %.4000s", p, crash)
		}
		if h.t.Failed() && p.Running() {
			status, _ := h.Try(Binary(h.t), "status")
			h.t.Logf("%s# ipoibd status\n%s", h.Name, status)
		}
	})
	return &Daemon{Process: p, Host: h}
}

// Flags returns the arguments that give the host its Overlay4 address and these peers.
func (h *Host) Flags(peers ...netip.Addr) []string {
	flags := []string{"--addr", h.Overlay4.String() + "/24"}
	for _, peer := range peers {
		flags = append(flags, "--peer", peer.String())
	}
	return flags
}

// Mesh starts a daemon on each host, with its Overlay4 address, all the others
// as peers over IPv4, and any further arguments.
func Mesh(hosts []*Host, args ...string) []*Daemon {
	hosts[0].t.Helper()
	daemons := make([]*Daemon, len(hosts))
	for i, h := range hosts {
		var peers []netip.Addr
		for _, other := range slices.Concat(hosts[:i], hosts[i+1:]) {
			peers = append(peers, other.IPv4)
		}
		daemons[i] = h.Daemon(append(h.Flags(peers...), args...)...)
	}
	return daemons
}

// Connect is Mesh for two hosts.
func Connect(a, b *Host, args ...string) (onA, onB *Daemon) {
	a.t.Helper()
	daemons := Mesh([]*Host{a, b}, args...)
	return daemons[0], daemons[1]
}

// Restart kills the daemon if it still runs, and starts it again as before.
func (d *Daemon) Restart() {
	d.Host.t.Helper()
	d.Kill()
	cmd := exec.Command(d.cmd.Path, d.cmd.Args[1:]...)
	cmd.Env = d.cmd.Env
	cmd.SysProcAttr = d.cmd.SysProcAttr
	*d = *d.Host.DaemonCommand(cmd)
}

// Status is the stable part of what "ipoibd status --json" prints.
type Status struct {
	Interfaces []Interface `json:"interfaces"`
}

// An Interface is one IPoIB interface in a Status.
type Interface struct {
	Name        string `json:"name"`
	LinkAddress string `json:"lladdr"`
	MTU         int    `json:"mtu"`
	Peers       []Peer `json:"peers"`
}

// A Peer is another host in a Status.
type Peer struct {
	Address     netip.Addr   `json:"address"`
	Connections []Connection `json:"connections"`
}

// A Connection is an RC connection in a Status.
type Connection struct {
	State     string `json:"state"`
	LocalQPN  uint32 `json:"local_qpn"`
	RemoteQPN uint32 `json:"remote_qpn"`
	MTU       int    `json:"mtu"`
	PathMTU   int    `json:"path_mtu"`
}

// StatusAs decodes the daemon's status as an S, such as Status or ipoib.Status.
func StatusAs[S any](d *Daemon) S {
	t := d.Host.t
	t.Helper()
	var status S
	out := d.Host.Run(Binary(t), "status", "--json")
	must(t, json.Unmarshal([]byte(out), &status), "decoding "+out)
	return status
}

// Status asks the daemon for its status.
func (d *Daemon) Status() Status {
	d.Host.t.Helper()
	return StatusAs[Status](d)
}

// Connections returns the daemon's connections to a peer, in any state.
func (d *Daemon) Connections(peer netip.Addr) []Connection {
	d.Host.t.Helper()
	var all []Connection
	for _, i := range d.Status().Interfaces {
		for _, p := range i.Peers {
			if p.Address == peer {
				all = append(all, p.Connections...)
			}
		}
	}
	return all
}

// Agree returns nil if two daemons on an IPv4 underlay hold the same n
// established connections to each other, and no others.
func Agree(a, b *Daemon, n int) error {
	a.Host.t.Helper()
	ours, theirs := a.Connections(b.Host.IPv4), b.Connections(a.Host.IPv4)
	same := len(ours) == n && len(theirs) == n
	for _, c := range ours {
		c.LocalQPN, c.RemoteQPN = c.RemoteQPN, c.LocalQPN // as the other end reports it
		same = same && c.State == "established" && slices.Contains(theirs, c)
	}
	if !same {
		return fmt.Errorf("want the same %d connections; %s has %+v and %s has %+v", n, a.Host.Name, ours, b.Host.Name, theirs)
	}
	return nil
}
