package engine

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestALongWaitEndsForInputOrOnTime(t *testing.T) {
	p, err := newPoller(true)
	must(t, err)
	defer p.close()
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	defer w.Close()
	fds := p.watch([]unix.PollFd{{Fd: -1}, {Fd: int32(r.Fd()), Events: unix.POLLIN}})

	began := time.Now()
	if p.wait(dozeFrom); time.Since(began) < dozeFrom || fds[1].Revents != 0 {
		t.Errorf("with no input, the wait took %v and found %#x", time.Since(began), fds[1].Revents)
	}
	time.AfterFunc(20*time.Millisecond, func() { _, _ = w.Write([]byte{0}) })
	if p.wait(patience); time.Since(began) > patience/2 || fds[1].Revents != unix.POLLIN {
		t.Errorf("with input, the wait took %v and found %#x", time.Since(began), fds[1].Revents)
	}

	info, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", p.dozer.fd))
	must(t, err)
	if strings.Contains(string(info), "tfd:") {
		t.Errorf("descriptors have stayed in the epoll set:\n%s", info)
	}
}

// epoll refuses a descriptor twice, and any once a user has too many watched.
func TestALongWaitServesWhatEpollWillNot(t *testing.T) {
	p, err := newPoller(true)
	must(t, err)
	defer p.close()
	twice := p.watch([]unix.PollFd{p.fds[0]})
	time.AfterFunc(20*time.Millisecond, func() { p.wake() })
	for began := time.Now(); twice[0].Revents == 0; p.wait(patience) { // a signal may cut a wait short
		if time.Since(began) > patience/2 {
			t.Fatal("the wait missed its input")
		}
	}
}
