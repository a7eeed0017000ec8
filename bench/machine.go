package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func describeMachine() string {
	model := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			model = strings.TrimSpace(value)
		}
	}
	var system unix.Utsname
	_ = unix.Uname(&system)
	return fmt.Sprintf("%s, %d cores, Linux %s, %s", model, runtime.NumCPU(), unix.ByteSliceToString(system.Release[:]), runtime.Version())
}

// machineCPU returns how long all processors together have been busy.
func machineCPU(t *trial) time.Duration {
	const tick = 10 * time.Millisecond // USER_HZ
	stat, err := os.ReadFile("/proc/stat")
	t.check(err)
	var user, nice, system, idle, waiting, irq, softirq int64
	_, err = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &irq, &softirq)
	t.check(err)
	return time.Duration(user+nice+system+irq+softirq) * tick
}
