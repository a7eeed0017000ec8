package probe

import (
	"fmt"
	"slices"
	"time"

	"ipoibd/internal/frame"
	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// state is how far a connection has come.
//
//	state        event               next
//	dialing      REP                 replied
//	replied      confirm (RTU)       established
//	offered      accept (REP)        accepting
//	accepting    RTU, or data        established
//	open states  disconnect (DREQ)   closing
//	closing      DREP                closed
//	any          REJ or DREQ         closed
type state uint8

const (
	dialing state = iota
	offered
	replied
	accepting
	established
	closing
	closed
)

// timeoutCode is 268 ms, which is what the probe asks of the peer's timers.
const timeoutCode mad.Timeout = 16

const (
	hopLimit  = 64
	cmRetries = 15
	rcRetries = 7
	// defaultMTU is the IP MTU that every node supports, and minMTU IPv4's least.
	defaultMTU, minMTU = 2044, 68
	// maxConns bounds what a peer that keeps dialling can cost.
	maxConns = 256
)

// conn is one connection, whichever side dialled.
type conn struct {
	state state
	// head addresses a message to the other end.
	head                mad.Header
	localQPN, remoteQPN roce.QPN
	pathMTU             roce.PathMTU
	mtu                 int // of IP, as both ends agreed
	private             mad.Private

	req    *mad.REQ
	reps   []*mad.REP // the peer's, repeats included
	ending mad.Message

	// unanswered is repeated at repeatAt, so many more times.
	unanswered mad.Message
	repeatAt   roce.Time
	repeats    int

	requester
	responder
}

func (c *conn) open() bool { return c.state >= replied && c.state <= established }

func (c *conn) enter(next state) { c.state, c.unanswered = next, nil }

// rejected reports whether the peer ended c with a REJ for this reason.
func (c *conn) rejected(reason mad.Reason) bool {
	rej, ok := c.ending.(*mad.REJ)
	return ok && rej.Reason == reason
}

// fate describes the peer's last word on c.
func (c *conn) fate() string {
	switch m := c.ending.(type) {
	case *mad.REJ:
		return fmt.Sprintf("REJ %v", m.Reason)
	case nil:
		if len(c.reps) > 0 {
			return "a REP"
		}
		return fmt.Sprintf("no answer in %v", patience)
	default:
		return fmt.Sprintf("a %v", m.Attribute())
	}
}

// agree settles the MTU. A senseless offer is the private-data check's
// business; the other checks go on with the default.
func (c *conn) agree(m mad.Message) {
	theirs := mad.PrivateOf(m).ReceiveMTU
	if theirs < minMTU+frame.HeaderLen {
		theirs = defaultMTU + frame.HeaderLen
	}
	c.mtu = int(min(theirs, c.private.ReceiveMTU)) - frame.HeaderLen
}

func (s *session) find(match func(*conn) bool) *conn {
	if i := slices.IndexFunc(s.conns, match); i >= 0 {
		return s.conns[i]
	}
	return nil
}

// held returns the REQ of the peer's that awaits an answer, if there is one.
func (s *session) held() *conn { return s.find(func(c *conn) bool { return c.state == offered }) }

func (s *session) private() mad.Private {
	return mad.Private{QPN: s.self.qpn, ReceiveMTU: uint32(s.self.mtu + frame.HeaderLen)}
}

func (s *session) newConn(first state) *conn {
	c := &conn{state: first, private: s.private()}
	c.head = mad.Header{TransactionID: s.rand.Uint64(), LocalCommID: mad.CommID(s.rand.Uint32() | 1)}
	c.localQPN = 1<<20 | roce.QPN(s.rand.IntN(1<<20))
	c.expected = s.self.firstPSN
	s.conns = append(s.conns, c)
	return c
}

func (s *session) sendMAD(m mad.Message) {
	s.transmit(s.path(), roce.UD{QPN: roce.QP1, QKey: roce.QP1QKey}.Packet(roce.QP1, mad.Encode(m)))
}

// ask moves c to a state in which it repeats m until that is answered.
func (s *session) ask(c *conn, next state, m mad.Message) {
	c.private.Put(m)
	c.state, c.unanswered, c.repeats, c.repeatAt = next, m, cmRetries, s.wire.Now().Add(resend)
	s.sendMAD(m)
}

func (s *session) repeatMADs() {
	now := s.wire.Now()
	for _, c := range s.conns {
		if c.unanswered != nil && c.repeats > 0 && now >= c.repeatAt {
			c.repeats, c.repeatAt = c.repeats-1, now.Add(resend)
			s.sendMAD(c.unanswered)
		}
	}
}

// request sends a REQ and waits for the peer to accept or reject it.
func (s *session) request(service mad.ServiceID) *conn {
	c, path := s.newConn(dialing), s.path()
	c.pathMTU = s.pathMTU
	c.req = &mad.REQ{
		Header: c.head, ServiceID: service, GUID: s.guid, QPN: c.localQPN, StartingPSN: c.expected,
		Transport: mad.TransportRC, PKey: s.PKey, PathMTU: c.pathMTU,
		RemoteCMTimeout: timeoutCode, LocalCMTimeout: timeoutCode, MaxCMRetries: cmRetries,
		AckTimeout: timeoutCode, RetryCount: rcRetries, RNRRetryCount: rcRetries,
		LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID, LocalGID: path.Src, RemoteGID: path.Dst,
		Class: path.Class, HopLimit: hopLimit,
	}
	s.ask(c, dialing, c.req)
	if !s.await(patience, func() bool { return c.state != dialing }) {
		s.disconnect(c)
	}
	return c
}

// dial is request with the retries that any peer may call for: a smaller path
// MTU, a stale QPN, or a crossing that the probe did not intend.
func (s *session) dial(prefix mad.Prefix) *conn {
	for retries := 2; ; {
		c := s.request(prefix.Service(s.peer.QPN))
		switch {
		case c.rejected(mad.ReasonPathMTU) && s.pathMTU > roce.MinPathMTU:
			s.pathMTU /= 2
			s.ceiling = s.pathMTU
		case (c.rejected(mad.ReasonStale) || c.rejected(mad.ReasonConsumer)) && retries > 0:
			retries--
			s.linger()
		default:
			return c
		}
	}
}

// dialAs takes an identity and gets as far as the peer's REP.
func (s *session) dialAs(self identity) (*conn, error) {
	if err := s.become(self); err != nil {
		return nil, err
	}
	c := s.dial(s.prefix)
	if c.state != replied {
		return nil, failed("a REP to a new REQ", "%s", c.fate())
	}
	return c, nil
}

// connectAs takes an identity and opens a connection.
func (s *session) connectAs(self identity) (*conn, error) {
	c, err := s.dialAs(self)
	if err == nil {
		s.confirm(c)
	}
	return c, err
}

func (s *session) connect() (*conn, error) { return s.connectAs(s.newIdentity()) }

func (s *session) confirm(c *conn) {
	rtu := &mad.RTU{Header: c.head}
	c.private.Put(rtu)
	c.enter(established)
	s.sendMAD(rtu)
}

func (s *session) accept(c *conn) {
	s.ask(c, accepting, &mad.REP{Header: c.head, GUID: s.guid, QPN: c.localQPN, StartingPSN: c.expected, RNRRetryCount: rcRetries})
}

func (s *session) reject(head mad.Header, subject mad.Subject, reason mad.Reason) {
	rej := &mad.REJ{Header: head, Subject: subject, Reason: reason}
	if reason == mad.ReasonTimeout {
		rej.ARI = mad.GUIDARI(s.guid)
	}
	s.private().Put(rej)
	s.sendMAD(rej)
}

// disconnect ends c in the way that its state calls for.
func (s *session) disconnect(c *conn) {
	switch {
	case c.state == dialing:
		c.enter(closed)
		s.reject(c.head, mad.SubjectOther, mad.ReasonTimeout)
	case c.state == offered:
		c.enter(closed)
		s.reject(c.head, mad.SubjectREQ, mad.ReasonConsumer)
	case c.open():
		if c.state == replied {
			s.confirm(c)
		}
		c.head.TransactionID = s.rand.Uint64()
		s.ask(c, closing, &mad.DREQ{Header: c.head, RemoteQPN: c.remoteQPN})
	}
}

// hangUp ends every connection. DREQs still unanswered at the limit are
// repeated while later checks run.
func (s *session) hangUp(limit time.Duration) {
	s.self.leaving = true
	for _, c := range s.conns {
		s.disconnect(c)
	}
	s.await(limit, func() bool {
		return s.find(func(c *conn) bool { return c.state == closing && c.repeats > 0 }) == nil
	})
}

func (s *session) receiveMAD(datagram []byte) {
	m, err := mad.Parse(datagram)
	if err != nil {
		s.oddities.note("an unreadable MAD (%v)", err)
		return
	}
	s.keepForAudit(m)
	head := m.Head()
	c := s.find(func(c *conn) bool { return c.head.LocalCommID == head.RemoteCommID })
	switch m := m.(type) {
	case *mad.REQ:
		s.receiveREQ(m)
	case *mad.REP:
		s.receiveREP(c, m)
	case *mad.MRA:
		s.oddities.note("an MRA that asked for more time than the probe has")
	case *mad.RTU:
		if c != nil && c.state == accepting {
			c.enter(established)
		}
	case *mad.REJ:
		if c == nil && head.RemoteCommID == 0 { // it withdraws a REQ
			c = s.find(func(c *conn) bool { return c.head.RemoteCommID == head.LocalCommID })
		}
		c.end(m)
	case *mad.DREQ:
		s.sendMAD(&mad.DREP{Header: head.Reply()})
		c.end(m)
	case *mad.DREP:
		if c != nil && c.state == closing {
			c.end(m)
		}
	}
}

func (c *conn) end(m mad.Message) {
	if c != nil && c.state != closed {
		c.enter(closed)
		c.ending = m
	}
}

func (s *session) receiveREQ(req *mad.REQ) {
	prefix, qpn, ok := req.ServiceID.IPoIB()
	known := s.find(func(c *conn) bool { return c.state != closed && c.head.RemoteCommID == req.LocalCommID })
	switch {
	case known != nil:
	case !ok || qpn != s.self.qpn:
		s.reject(req.Reply(), mad.SubjectREQ, mad.ReasonServiceID)
	case req.PathMTU == 0:
		s.oddities.note("a REQ with a reserved path MTU code")
		s.reject(req.Reply(), mad.SubjectREQ, mad.ReasonPathMTU)
	case s.self.leaving || len(s.conns) >= maxConns:
		s.reject(req.Reply(), mad.SubjectREQ, mad.ReasonConsumer)
	default:
		if s.peer.QPN == 0 {
			s.prefix = prefix // a first impression, until the handshake tells
		}
		c := s.newConn(offered)
		c.head.TransactionID, c.head.RemoteCommID = req.TransactionID, req.LocalCommID
		c.req, c.remoteQPN, c.pathMTU = req, req.QPN, req.PathMTU
		c.next, c.unacked = req.StartingPSN, req.StartingPSN
		c.agree(req)
		if !s.self.holding {
			s.accept(c)
		}
	}
}

func (s *session) receiveREP(c *conn, rep *mad.REP) {
	if c != nil && len(c.reps) <= 2*cmRetries {
		c.reps = append(c.reps, rep)
	}
	switch {
	case c != nil && c.state == dialing:
		c.enter(replied)
		c.head.RemoteCommID, c.remoteQPN = rep.LocalCommID, rep.QPN
		c.next, c.unacked = rep.StartingPSN, rep.StartingPSN
		c.agree(rep)
	case c == nil || c.state == closed || c.head.RemoteCommID != rep.LocalCommID:
		s.reject(rep.Reply(), mad.SubjectREP, mad.ReasonCommID)
	case c.state == established:
		s.confirm(c)
	}
}
