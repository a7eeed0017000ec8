package probe

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// session is the state of one run. Nothing happens in it unless a check sends
// or waits.
type session struct {
	Config
	wire      Wire
	batch     *roce.Batch
	capture   capture
	rand      *rand.Rand
	guid      mad.GUID
	deadline  roce.Time
	interrupt <-chan struct{}
	report    *Report

	self     identity
	nextQPN  roce.QPN
	conns    []*conn
	echoes   echoes
	oddities oddities

	// What has been learnt of the peer.
	peer    frame.LinkAddr
	prefix  mad.Prefix   // of the service ID that it serves
	pathMTU roce.PathMTU // the largest not known to fail
	ceiling roce.PathMTU // what its REJ 26 asked for, if it sent one
	mtu     int          // of IP, as the first handshake agreed
	setup   map[mad.Attribute][]mad.Message
	classes [len(kinds)][256]bool
}

func newSession(wire Wire, config Config, interrupt <-chan struct{}) *session {
	s := &session{
		Config:    config,
		wire:      wire,
		batch:     roce.NewBatch(0, 1),
		rand:      rand.New(rand.NewPCG(config.Seed, 0)),
		deadline:  wire.Now().Add(checkLimit),
		interrupt: interrupt,
		nextQPN:   config.QPN,
		prefix:    mad.PrefixRFC,
		pathMTU:   config.PathMTU,
		setup:     map[mad.Attribute][]mad.Message{},
	}
	s.guid = mad.GUID(s.rand.Uint64())
	s.echoes = echoes{local: config.Addr, remote: config.Target, id: uint16(s.rand.Uint32())}
	s.capture.start(config.Capture, wire.Now())
	return s
}

// linux reports whether the peer behaves as Linux's driver does, which its
// service ID gives away.
func (s *session) linux() bool { return s.prefix == mad.PrefixLinux }

func (s *session) interrupted() bool {
	select {
	case <-s.interrupt:
		return true
	default:
		return false
	}
}

func (s *session) over() bool { return s.wire.Now() >= s.deadline || s.interrupted() }

// await serves the peer until done reports true or the limit passes, and
// returns done's last word.
func (s *session) await(limit time.Duration, done func() bool) bool {
	const tick = 50 * time.Millisecond // for the CM's timers, and interrupts
	end := s.wire.Now().Add(limit)
	for !done() {
		now := s.wire.Now()
		if now >= end || s.over() {
			return false
		}
		for _, train := range s.wire.Receive(min(end, now.Add(tick))) {
			s.receive(train)
		}
		s.repeatMADs()
	}
	return true
}

// linger gives the peer time to do what it should not.
func (s *session) linger() { s.await(silence, func() bool { return false }) }

// insist calls ask, again and again, until done reports true or the limit passes.
func (s *session) insist(limit time.Duration, ask func(), done func() bool) bool {
	for range limit / resend {
		if s.over() {
			break
		}
		if ask(); s.await(resend, done) {
			return true
		}
	}
	return false
}

func (s *session) path() roce.Path {
	return roce.Path{
		Src: roce.GIDOf(s.Local), Dst: roce.GIDOf(s.Peer), SrcPort: s.SourcePort, DstPort: s.Port,
		Class: roce.ClassOf(s.DSCP), HopLimit: hopLimit,
	}
}

func (s *session) transmit(path roce.Path, p roce.Packet) {
	s.encode(path, p)
	s.flush()
}

// encode returns the bytes that the next flush will send. Packets leave one at
// a time, so that no offload can blur what a check means to send.
func (s *session) encode(path roce.Path, p roce.Packet) []byte {
	p.PKey = s.PKey
	s.batch.Add(&path, &p)
	return s.batch.Trains()[0].Data
}

func (s *session) flush() {
	s.capture.add(s.wire.Now(), s.batch.Trains()[0])
	if err := s.wire.Send(s.batch); err != nil {
		s.oddities.note("%v", err)
	}
}

func (s *session) receive(train roce.Train) {
	if from := train.Path.Src.Addr(); from != s.Peer {
		if from != s.Local && !train.Path.Dst.Addr().IsMulticast() {
			s.oddities.note("packets from %v, which is not the peer", from)
		}
		return
	}
	size := len(train.Data)
	if train.Packets() > 1 {
		size = train.Segment
	}
	for data := range slices.Chunk(train.Data, max(size, 1)) {
		single := roce.Train{Path: train.Path, Data: data}
		s.capture.add(s.wire.Now(), single)
		var r roce.Reader
		var p roce.Packet
		r.Reset(&single)
		if err := r.Next(&p); err != nil {
			s.oddities.note("unreadable packets (%v)", err)
			continue
		}
		s.classes[kindOf(&p)][train.Path.Class] = true
		s.dispatch(&p, train.Path.Class)
	}
}

func (s *session) dispatch(p *roce.Packet, class roce.TrafficClass) {
	switch {
	case !s.PKey.Matches(p.PKey):
		s.oddities.note("packets with P_Key %v", p.PKey)
	case !p.Opcode.IsUD():
		if c := s.find(func(c *conn) bool { return c.localQPN == p.DestQPN }); c != nil {
			s.receiveRC(c, p, class)
		}
	case p.DestQPN == roce.QP1 && p.QKey == roce.QP1QKey:
		s.receiveMAD(p.Payload)
	case p.DestQPN == roce.QP1 || p.QKey != s.QKey:
		s.oddities.note("datagrams for QPN %#x with Q_Key %v", p.DestQPN, p.QKey)
	case p.DestQPN == s.self.qpn || p.DestQPN == roce.MulticastQPN:
		s.receiveFrame(p.Payload, nil)
	}
}

// oddities are things noticed during a check that may explain its failure.
type oddities []string

func (o *oddities) note(format string, args ...any) {
	const most = 4
	if text := fmt.Sprintf(format, args...); len(*o) < most && !slices.Contains(*o, text) {
		*o = append(*o, text)
	}
}

func (o oddities) String() string {
	if len(o) == 0 {
		return ""
	}
	return "; also " + strings.Join(o, "; ")
}
