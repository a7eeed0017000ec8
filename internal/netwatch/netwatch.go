// Package netwatch tells its user that the kernel's links, addresses or routes
// may have changed. It never says what changed: netlink drops events under
// load and sends none for some changes, such as the IPv4 routes that vanish
// with a link, so the only safe response to any event is to read the state
// again.
//
// It imports no other package of this module.
package netwatch

import (
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const groups = unix.RTMGRP_LINK |
	unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
	unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE

// A Watcher is a subscription to one network namespace's changes.
type Watcher struct {
	socket *os.File
	done   chan struct{}
}

// Start watches the calling thread's network namespace. After each change it
// sends on changed without blocking, so the channel needs a buffer of one.
// Start watching before reading the state, or a change may fall in between.
func Start(changed chan<- struct{}) (*Watcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("subscribe to netlink: %w", err)
	}
	w := &Watcher{socket: os.NewFile(uintptr(fd), "netlink"), done: make(chan struct{})}
	go w.run(changed)
	return w, nil
}

func (w *Watcher) run(changed chan<- struct{}) {
	defer close(w.done)
	var discard [unix.SizeofNlMsghdr]byte
	for {
		// ENOBUFS reports lost events, which is itself news of a change.
		if _, err := w.socket.Read(discard[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		select {
		case changed <- struct{}{}:
		default:
		}
	}
}

// Close ends the subscription. Nothing is sent after it returns.
func (w *Watcher) Close() error {
	err := w.socket.Close()
	<-w.done
	return err
}

// Dump calls list until it completes without the kernel's tables changing
// under it, or has failed to a few times.
func Dump[T any](list func() ([]T, error)) ([]T, error) {
	const attempts = 5
	for i := 1; ; i++ {
		items, err := list()
		if i == attempts || !errors.Is(err, netlink.ErrDumpInterrupted) {
			return items, err
		}
	}
}
