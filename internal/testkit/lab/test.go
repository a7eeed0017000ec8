package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
)

// T is the part of testing.TB that the lab needs, so that a program can use it too.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Eventually polls check until it returns nil, and returns how long that took.
// Past the limit it fails the test with the last error.
func Eventually(t T, limit time.Duration, check func() error) time.Duration {
	t.Helper()
	start := time.Now()
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := check()
		if err == nil {
			return time.Since(start)
		}
		if time.Since(start) > limit {
			t.Fatalf("after %v: %v", limit, err)
		}
		time.Sleep(pause)
	}
}

func must(t T, err error, doing string) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", doing, err)
	}
}

const isolatedVariable = "IPOIBD_LAB_ISOLATED"

// Isolate runs the rest of the program in a network namespace that holds only
// a loopback device, so that no goroutine can reach the machine's own network.
// It does so by starting the program again; call it first:
//
//	func TestMain(m *testing.M) { lab.Isolate(); m.Run() }
//
// Without root it also enters a user namespace, where the system allows that.
func Isolate() {
	if os.Getenv(isolatedVariable) != "" {
		if err := raiseLoopback(); err != nil {
			fmt.Fprintln(os.Stderr, "lab: raising the loopback device:", err)
			os.Exit(1)
		}
		return
	}
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), isolatedVariable+"=1")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	runtime.LockOSThread() // The kernel sends Pdeathsig when the thread that forked ends.
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(max(exit.ExitCode(), 1))
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "lab: cannot make a network namespace (%v): run as root\n", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// raiseLoopback leaves a device that is up alone: a helper process of the test
// may have dropped the right to change it.
func raiseLoopback() error {
	lo, err := netlink.LinkByName("lo")
	if err != nil || lo.Attrs().RawFlags&syscall.IFF_UP != 0 {
		return err
	}
	return netlink.LinkSetUp(lo)
}
