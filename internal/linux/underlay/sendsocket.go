package underlay

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"ipoibd/internal/linux/hostnet"
	"ipoibd/roce"
)

// A sendSocket is a socket that only sends, from its own source port.
type sendSocket struct {
	port   uint16
	buffer int // the normal size of its send buffer
	// fd is valid once open is true. A spare socket opens when it is first used.
	fd   int
	open atomic.Bool

	// stallAt is the roce.Time from which trains are dropped if the socket is
	// still full. It is 0 if the last send succeeded.
	stallAt atomic.Int64

	// On IPv4, a TOS given with a packet also sets the packet's priority. Where that
	// priority would be wrong, the TOS is set on the socket instead.
	ipv4     bool
	priority int
	mu       sync.RWMutex      // read-locked while a send relies on class
	class    roce.TrafficClass // the socket's present TOS
}

// classOnSocket reports whether this class must be set on the socket, and not on the packet.
func (out *sendSocket) classOnSocket(class roce.TrafficClass) bool {
	const legacyBits = 0x18 // "low delay" and "throughput"
	return out.ipv4 && (out.priority != 0 || class&legacyBits != 0)
}

// lockClass sets the socket's class, and returns with mu read-locked so that the
// class stays. The caller must unlock it.
func (out *sendSocket) lockClass(class roce.TrafficClass) {
	for {
		out.mu.RLock()
		if out.class == class {
			return
		}
		out.mu.RUnlock()
		out.mu.Lock()
		// Setting the TOS resets the priority. Neither call can fail on an open socket that had that priority.
		out.class = class
		_ = unix.SetsockoptInt(out.fd, unix.IPPROTO_IP, unix.IP_TOS, int(class))
		_ = unix.SetsockoptInt(out.fd, unix.SOL_SOCKET, unix.SO_PRIORITY, out.priority)
		out.mu.Unlock()
	}
}

// sendSockets are the sending sockets of one address.
type sendSockets struct {
	all      []*sendSocket // the spare ones last
	priority int

	mu      sync.Mutex // held to open a socket
	address hostnet.Address
}

// add opens a socket on a free port. For a spare socket it only picks the port. If
// that port is taken by the time it is needed, sending fails and the path tries another.
func (o *sendSockets) add(buffer int, spare bool) error {
	for port := range sourcePorts {
		out := &sendSocket{port: port, buffer: buffer, ipv4: o.address.IP().Is4(), priority: o.priority}
		if slices.ContainsFunc(o.all, func(other *sendSocket) bool { return other.port == out.port }) {
			continue
		}
		if !spare {
			err := o.open(out)
			if errors.Is(err, unix.EADDRINUSE) {
				continue
			}
			if err != nil {
				return err
			}
		}
		o.all = append(o.all, out)
		return nil
	}
	return errNoSourcePort
}

// find returns the socket of a port, and opens it if it is a spare. It returns nil if that fails.
func (o *sendSockets) find(port uint16) *sendSocket {
	for _, out := range o.all {
		if out.port != port {
			continue
		}
		if !out.open.Load() {
			if err := o.open(out); err != nil {
				return nil
			}
		}
		return out
	}
	return nil
}

func (o *sendSockets) open(out *sendSocket) (err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !out.open.Load() {
		out.fd, err = openSendFd(o.address, out)
		out.open.Store(err == nil)
	}
	return err
}

// openSendFd returns a new descriptor that is bound to out's port.
func openSendFd(a hostnet.Address, out *sendSocket, options ...option) (int, error) {
	fd, err := openSocket(a, a.ExitDevice(), sendOptions4, sendOptions6)
	if err != nil {
		return -1, err
	}
	setBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, out.buffer)
	err = setOptions(fd, option{unix.SOL_SOCKET, unix.SO_PRIORITY, out.priority})
	if err != nil {
		err = fmt.Errorf("set priority %d, which above 6 takes CAP_NET_ADMIN: %w", out.priority, err)
	}
	err = errors.Join(err, refuseInput(fd), setOptions(fd, options...))
	if err == nil {
		err = bind(fd, a.IP(), out.port, a.IfIndex)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	setMulticastDevice(fd, a)
	return fd, nil
}

// setExit binds every open socket to another device, or to none if that is 0.
func (o *sendSockets) setExit(device int) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	next := o.address
	next.Exit = device
	if next == o.address {
		return nil
	}
	for _, out := range o.all {
		if out.open.Load() {
			if err := out.replace(next); err != nil {
				return err
			}
		}
	}
	o.address = next
	return nil
}

// replace puts a new socket for a in the place of the present one, since changing a
// socket's device would take CAP_NET_RAW. The new socket has the same port and the
// same descriptor number, so goroutines that are sending are not affected.
func (out *sendSocket) replace(a hostnet.Address) error {
	out.mu.Lock()
	defer out.mu.Unlock()
	share := option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1}
	_ = setOptions(out.fd, share)
	defer func() { _ = setOptions(out.fd, option{share.level, share.name, 0}) }()
	fd, err := openSendFd(a, out, share)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.Dup3(fd, out.fd, unix.O_CLOEXEC); err != nil {
		return os.NewSyscallError("dup3", err)
	}
	out.class = 0
	return nil
}

func (o *sendSockets) close() (errs []error) {
	for _, out := range o.all {
		if out.open.Load() {
			errs = append(errs, unix.Close(out.fd))
		}
	}
	o.all = nil
	return errs
}
