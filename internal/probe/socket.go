package probe

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/hostnet"
	"ipoibd/internal/underlay"
	"ipoibd/roce"
)

// Socket is the [Wire] of a real network. It needs no privilege.
type Socket struct {
	endpoint *underlay.Endpoint
	sender   *underlay.Sender
	receiver *underlay.Receiver
	opened   time.Time
}

// Listen opens the port on a local address, and joins the group if that is
// valid. If the port is taken, the error wraps [unix.EADDRINUSE].
func Listen(local hostnet.Address, port uint16, group netip.Addr) (*Socket, error) {
	endpoint, err := underlay.Open(0, local, underlay.Options{Port: port})
	if err != nil {
		return nil, err
	}
	if group.IsValid() {
		if err := endpoint.Join(group); err != nil {
			return nil, errors.Join(err, endpoint.Close())
		}
	}
	return &Socket{endpoint, underlay.NewSender(1), underlay.NewReceiver(window), time.Now()}, nil
}

// SourcePort returns the UDP port that packets must leave from.
func (s *Socket) SourcePort() uint16 { return s.endpoint.Ports()[0] }

// Close frees the port.
func (s *Socket) Close() error { return s.endpoint.Close() }

// Now implements [Wire].
func (s *Socket) Now() roce.Time { return roce.Time(time.Since(s.opened)) }

// Send implements [Wire].
func (s *Socket) Send(b *roce.Batch) error {
	defer b.Reset()
	switch r := s.sender.Send(s.Now(), b, underlay.Table{s.endpoint}); {
	case r.TooBig > 0:
		return errors.New("this host refused to send a packet that large")
	case r.Unreachable > 0:
		return errors.New("this host has no route to the peer")
	case r.Blocked || r.Stalled > 0:
		return errors.New("this host's send queue was full")
	case r.Failed > 0:
		return errors.New("this host refused to send, as its firewall would")
	}
	return nil
}

// Receive implements [Wire].
func (s *Socket) Receive(deadline roce.Time) []roce.Train {
	sockets := s.endpoint.Sockets(0)
	fds := make([]unix.PollFd, len(sockets))
	for i, socket := range sockets {
		fds[i] = unix.PollFd{Fd: int32(socket.Fd()), Events: unix.POLLIN}
	}
	timeout := unix.NsecToTimespec(int64(max(deadline-s.Now(), 0)))
	_, _ = unix.Ppoll(fds, &timeout, nil) // a signal only ends the wait early
	for _, socket := range sockets {
		if trains := s.receiver.Receive(socket); len(trains) > 0 {
			return trains
		}
	}
	return nil
}
