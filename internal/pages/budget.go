package pages

import (
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	// Making a page is paid for with so many times as long.
	workShare = 10
	// maxCredit is how much rest can be saved up. maxDebt bounds the rest that
	// is owed, since a page that hung has cost time but no work.
	maxCredit = time.Second
	maxDebt   = 2 * time.Second

	// Pages leave in chunks, so that many readers do not all want a core at once.
	chunkSize      = 64 << 10
	bytesPerSecond = 64 << 20
)

// A Budget is the processor time that some presses share.
type Budget struct {
	sending *rate.Limiter

	working sync.Mutex
	rested  time.Time // when the work so far has been paid for
}

// NewBudget returns a budget with all its credit.
func NewBudget() *Budget { return &Budget{sending: rate.NewLimiter(bytesPerSecond, 2*chunkSize)} }

// spend calls work once earlier work is paid for, unless stop closes first.
func (b *Budget) spend(stop <-chan struct{}, work func()) {
	b.working.Lock()
	defer b.working.Unlock()
	select {
	case <-time.After(time.Until(b.rested)):
	case <-stop:
		return
	}
	began := time.Now()
	work()
	took := time.Since(began)
	balance := max(b.rested.Sub(began), -maxCredit) + (workShare-1)*took
	b.rested = time.Now().Add(min(balance, maxDebt))
}
