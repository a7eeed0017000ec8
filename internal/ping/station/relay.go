package station

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"ipoibd/internal/ping"
)

// A client of a relay writes its ticket, in eight bytes. It then reads lines of
// JSON: one [Holding], and a [ping.Answer] for each reply.
const (
	namePrefix   = "@ipoibd/ping/"
	greetingTime = time.Second
	maxClients   = 256
	// inboxRoom holds a second's replies at the highest rate.
	inboxRoom = 1024
)

// A Holding says where a process holds the RoCEv2 port.
type Holding struct {
	Port      uint16
	Addresses []netip.Addr
	// Daemon is false for a ping, whose place another may take when it ends.
	Daemon bool
	// ProbeOnly is true for a daemon that is only an exporter.
	ProbeOnly bool
}

// A Relay passes replies from a hub to other processes.
type Relay struct {
	hub      *ping.Hub
	holding  func() Holding
	listener net.Listener
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// NewRelay serves the calling thread's network namespace. It calls holding from
// other goroutines, once for each client.
func NewRelay(hub *ping.Hub, holding func() Holding) (*Relay, error) {
	listener, err := net.Listen("unix", namePrefix+rand.Text())
	if err != nil {
		return nil, fmt.Errorf("open the ping socket: %w; the sandbox must allow AF_UNIX", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	r := &Relay{hub: hub, holding: holding, listener: listener, stop: stop}
	r.running.Go(func() { r.accept(ctx) })
	return r, nil
}

// Close hangs up on every client.
func (r *Relay) Close() error {
	err := r.listener.Close()
	r.stop()
	r.running.Wait()
	return err
}

func (r *Relay) accept(ctx context.Context) {
	places := make(chan struct{}, maxClients)
	for ctx.Err() == nil {
		conn, err := r.listener.Accept()
		if err != nil { // out of descriptors, if not closed
			pause(ctx, 100*time.Millisecond)
			continue
		}
		select {
		case places <- struct{}{}:
			r.running.Go(func() {
				r.serve(ctx, conn)
				<-places
			})
		default:
			_ = conn.Close()
		}
	}
}

func (r *Relay) serve(ctx context.Context, conn net.Conn) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = conn.Close() })

	var ticket ping.Ticket
	_ = conn.SetReadDeadline(time.Now().Add(greetingTime))
	if binary.Read(conn, binary.BigEndian, &ticket) != nil {
		return
	}
	inbox := ping.NewInbox(ticket, inboxRoom)
	if !r.hub.Add(inbox) {
		return
	}
	defer r.hub.Remove(inbox)
	_ = conn.SetReadDeadline(time.Time{})
	r.running.Go(func() {
		_, _ = conn.Read(make([]byte, 1)) // a client says no more
		hangUp()
	})

	out := json.NewEncoder(conn)
	for err := out.Encode(r.holding()); err == nil; {
		select {
		case a := <-inbox.Answers():
			err = out.Encode(a)
		case <-ctx.Done():
			return
		}
	}
}

var relayName = regexp.MustCompile(namePrefix + `\w+`)

// relays returns the names that claim to be a relay's.
func relays() []string {
	table, _ := os.ReadFile("/proc/thread-self/net/unix")
	names := relayName.FindAllString(string(table), -1)
	slices.Sort(names)
	return slices.Compact(names)
}

// FindExporter returns what a daemon with no interface holds, if one runs in the
// calling thread's network namespace. Any local user could claim to be one.
func FindExporter() (Holding, bool) {
	for _, name := range relays() {
		if s, err := subscribe(name, ping.NewTicket()); err == nil {
			if _ = s.conn.Close(); s.ProbeOnly {
				return s.Holding, true
			}
		}
	}
	return Holding{}, false
}

// A subscription is the client's end of a relay.
type subscription struct {
	Holding
	conn  net.Conn
	limit *io.LimitedReader
	in    *json.Decoder
}

// maxLine bounds what a false relay can make a client hold.
const maxLine = 1 << 20

func subscribe(name string, ticket ping.Ticket) (*subscription, error) {
	conn, err := net.Dial("unix", name)
	if err != nil {
		return nil, err
	}
	s := &subscription{conn: conn, limit: &io.LimitedReader{R: conn, N: maxLine}}
	s.in = json.NewDecoder(s.limit)
	_ = conn.SetDeadline(time.Now().Add(greetingTime))
	if err = binary.Write(conn, binary.BigEndian, ticket); err == nil {
		err = s.in.Decode(&s.Holding)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return s, conn.SetDeadline(time.Time{})
}

// fill puts answers into an inbox until either end hangs up.
func (s *subscription) fill(inbox *ping.Inbox) {
	defer s.conn.Close()
	for {
		var a ping.Answer
		if s.limit.N = maxLine; s.in.Decode(&a) != nil {
			return
		}
		inbox.Put(a)
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
