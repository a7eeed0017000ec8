package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/ipoib"
)

// maxReplySize is far above the status of a daemon with every table full.
const maxReplySize = 256 << 20

// ErrNoDaemon means that nobody to be believed is listening.
var ErrNoDaemon = errors.New("no ipoibd is running in this network namespace")

// Query returns the status of the only daemon in the calling thread's network
// namespace.
func Query(ctx context.Context) (ipoib.Status, error) {
	all, err := QueryAll(ctx)
	if err != nil {
		return ipoib.Status{}, err
	}
	if len(all) > 1 {
		return ipoib.Status{}, fmt.Errorf("%d daemons run in this network namespace; name an interface, such as %s or %s",
			len(all), firstInterface(all[0]), firstInterface(all[1]))
	}
	return all[0], nil
}

// QueryAll returns the status of each daemon in the calling thread's network
// namespace that answers, ordered by interface name. It fails if none does.
func QueryAll(ctx context.Context) ([]ipoib.Status, error) {
	names, err := listeners()
	if err != nil {
		return nil, fmt.Errorf("look for the daemon: %w; mount /proc", err)
	}
	// Others can fill a daemon's backlog for a moment.
	const retries, retryAfter = 20, 50 * time.Millisecond
	var all []ipoib.Status
	failure := fmt.Errorf("%w; start one, or run this where it runs (ip netns exec, docker exec)", ErrNoDaemon)
	for try := 0; try < retries && len(names) > 0; try++ {
		if try > 0 {
			pause(ctx, retryAfter)
		}
		var busy []string
		for _, name := range names {
			status, err := ask(ctx, name)
			switch {
			case err == nil:
				all = append(all, status)
			case errors.Is(err, unix.EAGAIN):
				busy = append(busy, name)
			case errors.Is(err, unix.ECONNREFUSED): // it has just exited, or never listened
			case errors.Is(failure, ErrNoDaemon):
				failure = err
			}
		}
		names = busy
	}
	if len(all) == 0 {
		return nil, failure
	}
	slices.SortFunc(all, func(a, b ipoib.Status) int { return strings.Compare(firstInterface(a), firstInterface(b)) })
	return all, nil
}

func firstInterface(s ipoib.Status) string {
	if len(s.Interfaces) == 0 {
		return ""
	}
	return s.Interfaces[0].Name
}

var socketName = regexp.MustCompile(namePrefix + `\w+`)

// listeners returns the names that claim to be a daemon's. Connecting tells
// which of them listen. The table is searched and not parsed: any user can put a
// newline in a socket's name, and procfs.NetUNIX then refuses the whole table.
func listeners() ([]string, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	names := socketName.FindAllString(string(table), -1)
	slices.Sort(names)
	return slices.Compact(names), err
}

func ask(ctx context.Context, name string) (ipoib.Status, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: name})
	if err != nil {
		return ipoib.Status{}, err
	}
	defer conn.Close()
	uid, err := peerUID(conn)
	if err != nil {
		return ipoib.Status{}, err
	}
	if uid == root || uid == os.Geteuid() {
		return receive(ctx, conn)
	}

	stranger := fmt.Errorf("%w: uid %d claims to be one, but the interface is not its own; if you trust it, run this as that user", ErrNoDaemon, uid)
	owned, err := tunsOwnedBy(uid)
	if err != nil {
		return ipoib.Status{}, err
	}
	if len(owned) == 0 {
		return ipoib.Status{}, stranger
	}
	status, err := receive(ctx, conn)
	if err != nil {
		return status, err
	}
	believed := len(status.Interfaces) > 0
	for _, i := range status.Interfaces {
		believed = believed && slices.Contains(owned, i.Name)
	}
	if !believed {
		return ipoib.Status{}, stranger
	}
	return status, nil
}

func tunsOwnedBy(uid int) ([]string, error) {
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the network devices: %w", err)
	}
	var names []string
	for _, link := range links {
		if tun, ok := link.(*netlink.Tuntap); ok && tun.Mode == netlink.TUNTAP_MODE_TUN && int(tun.Owner) == uid {
			names = append(names, tun.Name)
		}
	}
	return names, nil
}

func receive(ctx context.Context, conn *net.UnixConn) (ipoib.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	var r reply
	err := json.NewDecoder(io.LimitReader(conn, maxReplySize)).Decode(&r)
	switch {
	case err != nil && ctx.Err() != nil:
		return ipoib.Status{}, fmt.Errorf("the daemon does not answer (%w); read its log, and restart it if it hangs", ctx.Err())
	case err != nil:
		return ipoib.Status{}, fmt.Errorf("read the daemon's answer: %w; if ipoibd was upgraded, restart the daemon", err)
	case r.Status == nil:
		return ipoib.Status{}, errors.New(r.Error)
	}
	if r.Status.Port == 0 {
		modernize(r.Status)
	}
	return *r.Status, nil
}

// modernize fills in what a daemon of the first release leaves out. An upgrade leaves one running.
func modernize(s *ipoib.Status) {
	for n := range s.Interfaces {
		i := &s.Interfaces[n]
		i.Refusals, i.UnresolvedNames = []ipoib.Refusal{}, []ipoib.UnresolvedName{}
		for p := range i.Peers {
			i.Peers[p].Reachable = i.Peers[p].Up // the best that it knows
		}
	}
}
