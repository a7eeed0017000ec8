package underlay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/internal/linux/hostnet"
	"ipoibd/roce"
)

// A ProbeSocket sends single packets. Unlike an [Endpoint], it receives the ICMP
// errors that they cause. It does not need the RoCEv2 port.
type ProbeSocket struct {
	fd         int
	path       roce.Path
	batch      *roce.Batch
	icmpErrors []ICMPError
}

// An ICMPError is an ICMP error message about a packet that was sent.
type ICMPError struct {
	To    netip.Addr // where the packet was going
	By    netip.Addr // who sent the error
	Cause unix.Errno // ECONNREFUSED, EHOSTUNREACH, ENETUNREACH, or EACCES for a filter
	// Expired is set if the packet had used up its hop limit.
	Expired bool
}

// maxICMPErrors limits the errors that wait for [ProbeSocket.ICMPErrors].
const maxICMPErrors = 256

// OpenProbeSocket binds a source port, or for 0 a free one in RoCEv2's range.
func OpenProbeSocket(a hostnet.Address, port uint16, class roce.TrafficClass) (*ProbeSocket, error) {
	// A socket that is bound to a device misses the errors that arrive on another, such
	// as the kernel's own when ARP fails. So the exit device is set with IP_UNICAST_IF,
	// which takes the index in network byte order.
	exit := int(binary.NativeEndian.Uint32(binary.BigEndian.AppendUint32(nil, uint32(a.Exit))))
	bound := 0
	if a.EntryDevice() != 0 {
		// An address in a VRF, or on two devices, can only be used by a bound socket.
		bound = a.ExitDevice()
		exit = 0
	}
	fd, err := openSocket(a, bound,
		slices.Concat(sendOptions4, []option{
			{unix.IPPROTO_IP, unix.IP_RECVERR, 1}, {unix.IPPROTO_IP, unix.IP_TOS, int(class)}, {unix.IPPROTO_IP, unix.IP_UNICAST_IF, exit},
		}),
		slices.Concat(sendOptions6, []option{
			{unix.IPPROTO_IPV6, unix.IPV6_RECVERR, 1}, {unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(class)}, {unix.IPPROTO_IPV6, unix.IPV6_UNICAST_IF, exit},
		}))
	if err != nil {
		return nil, err
	}
	c := &ProbeSocket{fd: fd, path: roce.Path{Src: roce.GIDOf(a.IP()), SrcPort: port}, batch: roce.NewBatch(0, 1)}
	err = refuseInput(fd)
	switch {
	case err != nil:
	case port == 0:
		c.path.SrcPort, err = bindSourcePort(fd, a)
	default:
		err = bind(fd, a.IP(), port, a.IfIndex)
	}
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("send from UDP %v: %w", netip.AddrPortFrom(a.IP(), port), err)
	}
	return c, nil
}

// bindSourcePort binds a random free port in RoCEv2's range.
func bindSourcePort(fd int, a hostnet.Address) (uint16, error) {
	for port := range sourcePorts {
		err := bind(fd, a.IP(), port, a.IfIndex)
		if !errors.Is(err, unix.EADDRINUSE) {
			return port, err
		}
	}
	return 0, errNoSourcePort
}

// Port returns the source port.
func (c *ProbeSocket) Port() uint16 { return c.path.SrcPort }

// SetHopLimit sets the TTL or hop limit of the packets that follow.
func (c *ProbeSocket) SetHopLimit(hops uint8) error {
	if c.path.Src.Is4() {
		return setOptions(c.fd, option{unix.IPPROTO_IP, unix.IP_TTL, int(hops)})
	}
	return setOptions(c.fd, option{unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, int(hops)})
}

// Close frees the port.
func (c *ProbeSocket) Close() error { return unix.Close(c.fd) }

// Send sends p without blocking. An error is the kernel's.
func (c *ProbeSocket) Send(to netip.AddrPort, p *roce.Packet) error {
	c.path.Dst = roce.GIDOf(to.Addr())
	c.path.DstPort = to.Port()
	c.batch.Reset()
	c.batch.Add(&c.path, p)
	return c.Write(to, c.batch.Trains()[0].Data)
}

// Write is Send for a packet that is already encoded, for this source port.
func (c *ProbeSocket) Write(to netip.AddrPort, packet []byte) error {
	var name unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		name = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	err := unix.Sendto(c.fd, packet, 0, name)
	if err == nil {
		return nil
	}
	// A pending ICMP error fails the next send, even one to another host.
	hadErrors := c.readErrorQueue()
	if hadErrors {
		return unix.Sendto(c.fd, packet, 0, name)
	}
	return err
}

// ICMPErrors returns the ICMP errors since the last call.
func (c *ProbeSocket) ICMPErrors() (all []ICMPError) {
	c.readErrorQueue()
	all = c.icmpErrors
	c.icmpErrors = nil
	return all
}

// readErrorQueue empties the socket's error queue, and reports whether it held anything.
func (c *ProbeSocket) readErrorQueue() (found bool) {
	var control [128]byte
	for range maxICMPErrors {
		_, n, _, to, err := unix.Recvmsg(c.fd, nil, control[:], unix.MSG_ERRQUEUE)
		if err != nil {
			break
		}
		found = true
		if _, report, _, err := unix.ParseOneSocketControlMessage(control[:n]); err == nil && len(c.icmpErrors) < maxICMPErrors {
			if b, ok := parseICMPError(to, report); ok {
				c.icmpErrors = append(c.icmpErrors, b)
			}
		}
	}
	return found
}

// parseICMPError reads a sock_extended_err, and the sender's address that follows it.
func parseICMPError(to unix.Sockaddr, report []byte) (b ICMPError, ok bool) {
	const size = int(unsafe.Sizeof(unix.SockExtendedErr{}))
	if len(report) < size {
		return b, false
	}
	e := (*unix.SockExtendedErr)(unsafe.Pointer(&report[0]))
	var sender messageBuffers
	copy(sender.name[:], report[size:])
	by, _ := sender.getName()
	b = ICMPError{By: by.Addr(), Cause: unix.Errno(e.Errno)}
	switch to := to.(type) {
	case *unix.SockaddrInet4:
		b.To = netip.AddrFrom4(to.Addr)
	case *unix.SockaddrInet6:
		b.To = netip.AddrFrom16(to.Addr)
	}
	// On IPv4 the kernel reports "administratively prohibited" as unreachable.
	const unreachable, netProhibited, hostProhibited, filtered = 3, 9, 10, 13
	if e.Origin == unix.SO_EE_ORIGIN_ICMP && e.Type == unreachable && (e.Code == netProhibited || e.Code == hostProhibited || e.Code == filtered) {
		b.Cause = unix.EACCES
	}
	const timeExceeded4, timeExceeded6 = 11, 3
	b.Expired = e.Origin == unix.SO_EE_ORIGIN_ICMP && e.Type == timeExceeded4 || e.Origin == unix.SO_EE_ORIGIN_ICMP6 && e.Type == timeExceeded6
	return b, e.Origin == unix.SO_EE_ORIGIN_ICMP || e.Origin == unix.SO_EE_ORIGIN_ICMP6
}
