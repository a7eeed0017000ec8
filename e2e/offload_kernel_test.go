package e2e

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/internal/testkit/lab"
	"ipoibd/tun"
)

// lackingVariable names an environment variable that holds TUN_F flags. If it is set, this test
// binary only executes its arguments, under a seccomp filter that refuses those flags as an older
// kernel does.
const lackingVariable = "IPOIBD_TEST_LACKING_OFFLOADS"

func init() {
	if flags, err := strconv.Atoi(os.Getenv(lackingVariable)); err == nil {
		fmt.Fprintln(os.Stderr, execLacking(uint32(flags), os.Args[1:]))
		os.Exit(1)
	}
}

func execLacking(flags uint32, args []string) error {
	// These are offsets in struct seccomp_data: of the system call's number, and of the low 32 bits of
	// its second and third arguments. Low is 4 on a big-endian machine, and otherwise 0.
	low := 4 * uint32(binary.NativeEndian.Uint16([]byte{0, 1})&1)
	call := uint32(0)
	request := 24 + low
	argument := 32 + low
	const load, equal, anyOf, verdict = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JSET, unix.BPF_RET
	filter := []unix.SockFilter{
		{Code: load, K: call}, {Code: equal, K: unix.SYS_IOCTL, Jf: 5},
		{Code: load, K: request}, {Code: equal, K: unix.TUNSETOFFLOAD, Jf: 3},
		{Code: load, K: argument}, {Code: anyOf, K: flags, Jf: 1},
		{Code: verdict, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EINVAL)},
		{Code: verdict, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return unix.Exec(args[0], args, os.Environ())
}

// tunFlagUDPTunnelGSO is Linux's TUN_F_UDP_TUNNEL_GSO.
const tunFlagUDPTunnelGSO = 0x80

// udpGSO says what the running kernel does with UDP GSO packets on a TUN.
type udpGSO struct {
	read    bool // it hands them to the daemon whole, as it does from Linux 6.2
	written bool // the daemon writes them whole, which takes Linux 6.9
	// tunnels is set if a TUN has offloads for UDP tunnels, as it does from Linux 6.17. Only then
	// can the daemon tell the segments of a tunnel's GSO packet from ordinary datagrams.
	tunnels bool
}

func kernelUDPGSO(t *testing.T) (has udpGSO) {
	t.Helper()
	must(t, lab.NewHost(t, "kernel").Do(func() error {
		device, err := tun.Open(tun.Config{Name: "ib0"})
		if err != nil {
			return err
		}
		has.written = device.EnableOffloads().UDP
		err = unix.IoctlSetInt(device.Queues()[0].Fd(), unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_USO4|unix.TUN_F_USO6)
		has.read = err == nil
		err = unix.IoctlSetInt(device.Queues()[0].Fd(), unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4|tunFlagUDPTunnelGSO)
		has.tunnels = err == nil
		return device.Close()
	}))
	return has
}

func TestAKernelThatLacksOffloads(t *testing.T) {
	t.Parallel()
	const uso, tso = unix.TUN_F_USO4 | unix.TUN_F_USO6, unix.TUN_F_TSO4 | unix.TUN_F_TSO6
	for feature, flags := range map[string]int{"tx-udp-segmentation": uso, "tx-tcp-segmentation": uso | tso, "tx-checksum-ip-generic": uso | tso | unix.TUN_F_CSUM} {
		t.Run(feature, func(t *testing.T) {
			t.Parallel()
			a, b := lab.Pair(t, lab.Link{})
			cmd := exec.Command("/proc/self/exe", append([]string{lab.Binary(t)}, dualStack(b, peerFlags(a)...)...)...)
			cmd.Env = append(os.Environ(), fmt.Sprint(lackingVariable, "=", flags))
			r := routeThrough(t, a.Daemon(dualStack(a, peerFlags(b)...)...), b.DaemonCommand(cmd), lab.Link{NoOffloads: true})
			states := map[*lab.Host]string{a: ": on", b: ": off"}
			if flags == uso && !kernelUDPGSO(t).read {
				states[a] = ": off"
			}
			for h, want := range states {
				if out := h.Run("ethtool", "--show-features", "ib0"); !strings.Contains(out, feature+want) {
					t.Fatalf("%s lacks %q:\n%s", h.Name, feature+want, out)
				}
			}
			udp := countGSOPackets(r.onB, "meta l4proto udp")
			r.carry()
			if n := udp.Packets(); n != 0 {
				t.Errorf("a kernel without UDP segmentation was given %d GSO packets", n)
			}
			// Kernels before 6.11 send no UDP GSO packet through a device without checksum offload.
			r.to.Run("ethtool", "-K", "eth0", "tx", "on")
			route{t, r.onB, r.onA, r.to, r.from}.carry()
		})
	}
}
