package path

import (
	"errors"
	"time"

	"ipoibd/internal/sched/fifo"
	"ipoibd/internal/sched/overload"
	"ipoibd/roce"
)

// These are the causes of an [MTUChanged] event.
var (
	errLocalMTU  = errors.New("underlay MTU changed")
	errRemoteMTU = errors.New("peer's underlay MTU changed")
	errBlackHole = errors.New("small packets pass, but the path drops large ones")
	errGrew      = errors.New("the path carries larger packets again")
)

// EventKind says what an [Event] reports.
type EventKind uint8

const (
	// SendProbe asks for Probe to be sent.
	SendProbe EventKind = iota
	// StateChanged says that [Path.State] is no longer Was.
	StateChanged
	// MTUChanged says that [Path.MTU] has changed, for Cause.
	MTUChanged
	// DatagramPortChanged says that IP datagrams have a new source port.
	DatagramPortChanged
	// TrainsChanged says that [Path.DropsTrains] has changed.
	TrainsChanged
)

// Event is something that the path's owner must act on.
type Event struct {
	Kind  EventKind
	Probe Probe
	Was   State
	Cause error
}

// output is what the state machines of one path share.
type output struct {
	events fifo.Queue[Event]
	rtt    time.Duration

	overload *overload.Detector
	peer     roce.GID
}

// overloadWait returns the least time to wait for a reply. It is 0 unless the peer or the whole link is slow.
func (o *output) overloadWait(now roce.Time) time.Duration { return o.overload.WaitFor(now, o.peer) }

func (o *output) send(probe Probe) { o.events.Push(Event{Kind: SendProbe, Probe: probe}) }

// replyDeadline returns when a probe that is sent now counts as unanswered.
func (o *output) replyDeadline(now roce.Time, timeout time.Duration) roce.Time {
	return now.Add(max(timeout+2*o.rtt, o.overloadWait(now)))
}
