package underlay

import (
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
)

// RoCEv2 source ports come from the dynamic range.
const (
	firstSourcePort = 0xc000
	dynamicPorts    = 0x4000
)

var errNoSourcePort = errors.New("every source port from 49152 up is in use, or is in net.ipv4.ip_local_reserved_ports")

// sourcePorts yields the ports to try, from a random one on. It leaves out those in
// ip_local_reserved_ports, which the kernel keeps free only when it picks a port itself.
// If that is all of them, they are taken to be reserved for RoCE.
func sourcePorts(yield func(port uint16) bool) {
	var reserved [1 << 16]bool
	text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_local_reserved_ports") // It applies to IPv6 too.
	for item := range strings.SplitSeq(strings.TrimSpace(string(text)), ",") {
		from, to, _ := strings.Cut(item, "-")
		first, _ := strconv.ParseUint(from, 10, 16)
		last, _ := strconv.ParseUint(to, 10, 16)
		for port := first; port <= max(first, last); port++ {
			reserved[port] = true
		}
	}
	allReserved := !slices.Contains(reserved[firstSourcePort:], false)
	start := rand.IntN(dynamicPorts)
	for i := range dynamicPorts {
		port := uint16(firstSourcePort + (start+i)%dynamicPorts)
		if reserved[port] && !allReserved {
			continue
		}
		more := yield(port)
		if !more {
			return
		}
	}
}
