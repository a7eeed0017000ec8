package daemon

import (
	"encoding/binary"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// linger is how long a worker that has just had input waits for more without
// telling Go's scheduler.
const linger = 10 * time.Millisecond

// A poller is where a worker sleeps. Go's own rounds short waits up to a
// millisecond, which is too coarse for pacing.
type poller struct {
	fds     []unix.PollFd // the worker's, after the eventfd
	timeout unix.Timespec
	busy    bool

	mu      sync.RWMutex // keeps close from racing wake
	eventfd int
}

func newPoller() (*poller, error) {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	return &poller{eventfd: fd, fds: []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}}, nil
}

// watch replaces the descriptors that wait waits on, and returns them as it
// will fill them in.
func (p *poller) watch(fds []unix.PollFd) []unix.PollFd {
	p.fds = append(p.fds[:1], fds...)
	return p.fds[1:]
}

// wait sleeps until a descriptor is ready, wake is called, or at most for d.
//
// While traffic flows it makes a raw system call. The scheduler then does not
// take the thread's P and hand it back, which would cost thread switches on
// every round trip. A garbage collection still stops it, by signal.
func (p *poller) wait(d time.Duration) {
	d = max(d, 0)
	lingering := p.busy && d >= linger
	if lingering {
		d = linger
	}
	p.timeout = unix.NsecToTimespec(int64(d))
	var ready uintptr
	var errno unix.Errno
	if p.busy || d == 0 {
		ready, _, errno = unix.RawSyscall6(unix.SYS_PPOLL,
			uintptr(unsafe.Pointer(&p.fds[0])), uintptr(len(p.fds)), uintptr(unsafe.Pointer(&p.timeout)), 0, 0, 0)
	} else {
		ready, _, errno = unix.Syscall6(unix.SYS_PPOLL,
			uintptr(unsafe.Pointer(&p.fds[0])), uintptr(len(p.fds)), uintptr(unsafe.Pointer(&p.timeout)), 0, 0, 0)
	}
	switch {
	case errno != 0:
		for i := range p.fds {
			p.fds[i].Revents = 0
		}
	case p.fds[0].Revents != 0:
		var count [8]byte
		_, _ = unix.Read(int(p.fds[0].Fd), count[:])
		p.busy = p.busy || ready > 1
	case ready > 0:
		p.busy = true
	case lingering:
		p.busy = false
	}
}

// wake ends the current or the next wait. Any goroutine may call it. It reports
// false if the poller is closed.
func (p *poller) wake() bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.eventfd < 0 {
		return false
	}
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(p.eventfd, one[:])
	return true
}

func (p *poller) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = unix.Close(p.eventfd)
	p.eventfd = -1
}
