package sdnotify

import (
	"slices"
	"strings"
	"sync"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
)

// maxFlush bounds the wait for the last messages.
const maxFlush = 100 * time.Millisecond

// A Notifier sends messages in order. Of those that wait and begin with the
// same variable it keeps the latest, so they are few, and READY is never lost.
type Notifier struct {
	log *zap.Logger

	mu      sync.Mutex
	waiting []string
	drained chan struct{} // nil unless drain runs
}

// New returns a notifier that logs its failures.
func New(log *zap.Logger) *Notifier { return &Notifier{log: log} }

// Send queues a message such as "READY=1". Without systemd it goes nowhere.
func (n *Notifier) Send(message string) {
	variable, _, _ := strings.Cut(message, "=")
	n.mu.Lock()
	defer n.mu.Unlock()
	n.waiting = append(slices.DeleteFunc(n.waiting, func(m string) bool { return strings.HasPrefix(m, variable+"=") }), message)
	if n.drained == nil {
		n.drained = make(chan struct{})
		go n.drain()
	}
}

// Flush gives what is queued a moment to leave.
func (n *Notifier) Flush() {
	n.mu.Lock()
	drained := n.drained
	n.mu.Unlock()
	if drained != nil {
		select {
		case <-drained:
		case <-time.After(maxFlush):
		}
	}
}

func (n *Notifier) drain() {
	for message, ok := n.next(); ok; message, ok = n.next() {
		if _, err := sd.SdNotify(false, message); err != nil {
			n.log.Warn("could not notify systemd", zap.Error(err))
		}
	}
}

func (n *Notifier) next() (message string, ok bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.waiting) == 0 {
		close(n.drained)
		n.drained = nil
		return "", false
	}
	message, n.waiting = n.waiting[0], n.waiting[1:]
	return message, true
}
