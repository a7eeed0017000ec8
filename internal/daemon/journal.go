package daemon

import (
	"net/netip"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"ipoibd/ipoib"
)

// segmentationRefused is the one event that workers themselves report.
const segmentationRefused ipoib.EventKind = "the kernel refuses UDP segmentation; sending packets singly, which is slower"

// In each period the journal writes so many lines about one subject, and so
// many in all. It counts the rest.
const (
	journalPeriod   = 10 * time.Second
	linesPerSubject = 5
	linesPerPeriod  = 200
	journalBacklog  = 512
)

// A journal logs events for goroutines that must not wait for the log.
type journal struct {
	log    *zap.Logger
	events chan ipoib.Event
	done   chan struct{}
	lost   atomic.Uint64

	written map[subject]int
	total   int
}

type subject struct {
	kind ipoib.EventKind
	link string
	peer netip.Addr
	lane int
}

func startJournal(log *zap.Logger) *journal {
	j := &journal{log: log, events: make(chan ipoib.Event, journalBacklog), done: make(chan struct{}), written: make(map[subject]int)}
	go j.run()
	return j
}

// event queues e, or counts it if the queue is full.
func (j *journal) event(e ipoib.Event) {
	select {
	case j.events <- e:
	default:
		j.lost.Add(1)
	}
}

// stop writes what is queued. No event may follow.
func (j *journal) stop() {
	close(j.events)
	<-j.done
}

func (j *journal) run() {
	defer close(j.done)
	var periodOver <-chan time.Time
	for {
		select {
		case e, ok := <-j.events:
			if !ok {
				j.endPeriod()
				return
			}
			if periodOver == nil {
				periodOver = time.After(journalPeriod)
			}
			j.write(e)
		case <-periodOver:
			periodOver = nil
			j.endPeriod()
		}
	}
}

func (j *journal) endPeriod() {
	clear(j.written)
	j.total = 0
	if lost := j.lost.Swap(0); lost > 0 {
		j.log.Warn("repeated log lines were suppressed", zap.Uint64("lines", lost))
	}
}

func (j *journal) write(e ipoib.Event) {
	line := j.log.Check(levelOf(e.Kind), string(e.Kind))
	if line == nil {
		return
	}
	about := subject{e.Kind, e.Link, e.Peer, e.Lane}
	if j.total == linesPerPeriod || j.written[about] == linesPerSubject {
		j.lost.Add(1)
		return
	}
	j.total++
	j.written[about]++
	line.Write(fieldsOf(e)...)
}

func levelOf(kind ipoib.EventKind) zapcore.Level {
	switch kind {
	case ipoib.PeerDown, ipoib.PeerRefused, ipoib.PathMTUChanged, ipoib.DuplicateAddress, segmentationRefused:
		return zapcore.WarnLevel
	default:
		return zapcore.InfoLevel
	}
}

func fieldsOf(e ipoib.Event) (fields []zap.Field) {
	add := func(present bool, f zap.Field) {
		if present {
			fields = append(fields, f)
		}
	}
	add(e.Link != "", zap.String("interface", e.Link))
	add(e.Peer.IsValid(), zap.Stringer("peer", e.Peer))
	add(e.Address.IsValid(), zap.Stringer("address", e.Address))
	add(e.Kind == ipoib.Connected || e.Kind == ipoib.Disconnected, zap.Int("lane", e.Lane))
	add(e.MTU != 0, zap.Int("mtu", e.MTU))
	add(e.PathMTU != 0, zap.Int("path_mtu", int(e.PathMTU)))
	add(e.Cause != nil, zap.NamedError("cause", e.Cause))
	return fields
}
