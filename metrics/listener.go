package metrics

import (
	"context"
	"net"
	"slices"
	"sync"

	"golang.org/x/time/rate"
)

const (
	maxConnections = 128
	// maxExcused leaves some connections that can always give way.
	maxExcused = maxConnections / 2
	// maxProbes is how many connections may wait for /probe, beyond maxConnections.
	// It is above what the exporter's rate lets gather when no target answers.
	maxProbes = 1024
	// At this pace even a flood leaves a new client 30 ms to ask.
	acceptsPerSecond = 2000
)

// A listener never turns a new client away. When it is full it closes the
// connection that has gone longest without taking any of an answer.
type listener struct {
	net.Listener
	pace *rate.Limiter

	mu      sync.Mutex
	clients []*client // the one that gives way first, first
	excused int
	probes  int
}

type client struct {
	net.Conn
	listener *listener
	excused  bool
	probing  bool
}

func newListener(l net.Listener) *listener {
	return &listener{Listener: l, pace: rate.NewLimiter(acceptsPerSecond, 8)}
}

func (l *listener) Accept() (net.Conn, error) {
	_ = l.pace.Wait(context.Background())
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &client{Conn: conn, listener: l}
	if evicted := l.add(c); evicted != nil {
		_ = evicted.Close()
	}
	return c, nil
}

func (l *listener) add(c *client) (evicted *client) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.clients = append(l.clients, c); len(l.clients)-l.probes <= maxConnections {
		return nil
	}
	return l.clients[slices.IndexFunc(l.clients, func(c *client) bool { return !c.excused && !c.probing })]
}

// remove reports whether c was there. The caller holds mu.
func (l *listener) remove(c *client) bool {
	before := len(l.clients)
	l.clients = slices.DeleteFunc(l.clients, func(other *client) bool { return other == c })
	return len(l.clients) < before
}

func (c *client) Close() error {
	c.listener.mu.Lock()
	c.listener.remove(c)
	c.listener.mu.Unlock()
	return c.Conn.Close()
}

func (c *client) Write(b []byte) (int, error) {
	n, err := c.Conn.Write(b)
	c.advance()
	return n, err
}

// advance makes c the last to give way.
func (c *client) advance() {
	l := c.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.remove(c) {
		l.clients = append(l.clients, c)
	}
}

type clientKey struct{}

func withClient(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, clientKey{}, c)
}

// excuse keeps a request's connection from giving way while it is we who are slow.
func excuse(ctx context.Context) (end func()) {
	c, ok := ctx.Value(clientKey{}).(*client)
	if !ok {
		return func() {}
	}
	return c.mark(&c.excused, &c.listener.excused, maxExcused)
}

// setAside is [excuse] for a probe, which waits for another host. Hundreds may do
// so at once, so they leave their places to other clients meanwhile.
func setAside(ctx context.Context) (end func()) {
	c, ok := ctx.Value(clientKey{}).(*client)
	if !ok {
		return func() {}
	}
	return c.mark(&c.probing, &c.listener.probes, maxProbes)
}

// mark sets a flag of c until end is called, unless limit clients have it already.
func (c *client) mark(flag *bool, count *int, limit int) (end func()) {
	l := c.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	if *count == limit {
		return func() {}
	}
	*flag = true
	*count++
	return func() {
		c.advance()
		l.mu.Lock()
		defer l.mu.Unlock()
		*flag = false
		*count--
	}
}
