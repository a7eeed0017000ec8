package member

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/net/dns/dnsmessage"

	"ipoibd/internal/config"
)

// Addresses returns every address of a host, best first, for a command that asks once.
func Addresses(ctx context.Context, host config.Peer) ([]netip.Addr, error) {
	if host.Addr.IsValid() {
		return []netip.Addr{host.Addr}, nil
	}
	addresses, _, err := search(ctx, "ip", host.Name)
	return addresses, err
}

// search asks the system's resolver. It also returns the full names that the
// resolver put to DNS, in order, which Go reveals in no other way. If any
// address came from DNS, it came from the last.
func search(ctx context.Context, network, name string) (addresses []netip.Addr, asked []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	var t trail
	addresses, err = (&net.Resolver{Dial: t.dial}).LookupNetIP(ctx, network, name)
	for i, a := range addresses {
		addresses[i] = a.Unmap()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return addresses, slices.Clone(t.names), err
}

// A trail records the name in each query that is sent through it.
type trail struct {
	mu    sync.Mutex
	names []string
}

func (t *trail) dial(ctx context.Context, network, server string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, server)
	if err != nil {
		return nil, err
	}
	// The resolver frames its queries by whether it is given a net.PacketConn.
	if udp, ok := conn.(*net.UDPConn); ok {
		return udpQueries{udp, t}, nil
	}
	return tcpQueries{conn, t}, nil
}

func (t *trail) note(query []byte) {
	var m dnsmessage.Message
	if m.Unpack(query) == nil && len(m.Questions) > 0 {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.names = append(t.names, m.Questions[0].Name.String())
	}
}

type udpQueries struct {
	*net.UDPConn
	trail *trail
}

func (c udpQueries) Write(query []byte) (int, error) {
	c.trail.note(query)
	return c.UDPConn.Write(query)
}

type tcpQueries struct {
	net.Conn
	trail *trail
}

func (c tcpQueries) Write(query []byte) (int, error) {
	c.trail.note(query[min(2, len(query)):]) // after its length
	return c.Conn.Write(query)
}
