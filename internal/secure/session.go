package secure

import (
	"sync/atomic"
	"time"

	"ipoibd/roce"
)

const (
	// A session's initiator renews it, and if that fails its responder does.
	renewAfter     = 120 * time.Second
	responderDelay = 10 * time.Second
	sessionLife    = 180 * time.Second
	// unconfirmedLife outlasts the attempt whose repeats the session must answer.
	unconfirmedLife = 15 * time.Second
	attemptLife     = 10 * time.Second
	// revokedLife is what is left to a session whose cluster key has been removed.
	revokedLife = 4 * time.Second

	firstRetry = 250 * time.Millisecond
)

// session is the keys of one handshake.
//
//	state        from                       seals     opens
//	unconfirmed  the handshake              hellos    all
//	confirmed    the first packet it opens  all, if   all
//	                                        the last
type session struct {
	// Gates use these.
	sealer    *sealer
	opener    *opener
	confirmed atomic.Bool

	key       Key
	peer      mark
	initiator bool
	revoked   bool
	made, end roce.Time
	// patience is how long an initiator waits to have it confirmed, before it starts again.
	patience time.Duration
	// response is kept by a responder until it is known to have arrived.
	response *message

	// A question is the generation of our group secrets that went with it.
	owed, answered uint32
	asking         backoff
}

func newSession(now roce.Time, a *agreement, response *message) *session {
	return &session{
		sealer: newSealer(&a.send), opener: newOpener(&a.receive, 0), key: a.key, peer: a.peer,
		initiator: response == nil, response: response, made: now, end: now.Add(unconfirmedLife),
	}
}

func (s *session) confirm() {
	s.confirmed.Store(true)
	if s.response = nil; !s.revoked {
		s.end = s.made.Add(sessionLife)
	}
}

func (s *session) revoke(now roce.Time) {
	s.revoked, s.end = true, min(s.end, now.Add(revokedLife))
}

func (s *session) renewal() roce.Time {
	if s.initiator {
		return s.made.Add(renewAfter)
	}
	return s.made.Add(renewAfter + responderDelay)
}

// sealHello returns nil if the stream is used up.
func (s *session) sealHello(h *hello) *message {
	m := newMessage(helloType, 0, h.encode())
	if ok, _ := s.sealer.seal(new(nonce), helloStream, m[bodyStart:helloEnd], m[:bodyStart]); !ok {
		return nil
	}
	return m
}

// backoff spaces the repeats of a message. Its zero value has sent none.
type backoff struct {
	last  roce.Time
	tries int
}

// next returns when to send again, which is at most the ceiling after the last time.
func (b *backoff) next(ceiling time.Duration) roce.Time {
	if b.tries == 0 {
		return 0
	}
	return b.last.Add(min(firstRetry<<min(b.tries-1, 8), ceiling))
}

func (b *backoff) sent(now roce.Time) { b.last, b.tries = now, b.tries+1 }
