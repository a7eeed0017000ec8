package pages

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"
)

const (
	maxPages = 2
	// maxStall is how long in all a reader may keep its page waiting, once
	// others need the room. Until they do, it may take as long as it likes.
	maxStall = 500 * time.Millisecond
)

// ErrClosed is the outcome of a page that was not made before Close.
var ErrClosed = errors.New("the daemon is stopping")

// A Press makes one kind of page.
type Press struct {
	render  func(io.Writer) error
	budget  *Budget
	buffers sync.Pool // of *bytes.Buffer, which an idle daemon so gives back
	stop    chan struct{}
	running sync.WaitGroup

	mu     sync.Mutex
	closed bool
	next   *page   // asked for, but not begun
	out    []*page // begun, and still in use
}

type page struct {
	readers []*Reader
	made    chan struct{}
	text    *bytes.Buffer
	err     error
}

// NewPress returns a press that calls render for each page, one call at a time.
func NewPress(budget *Budget, render func(io.Writer) error) *Press {
	return &Press{render: render, budget: budget, stop: make(chan struct{}), buffers: sync.Pool{New: func() any { return new(bytes.Buffer) }}}
}

// Close returns once render has been called for the last time, and has returned.
func (p *Press) Close() {
	p.mu.Lock()
	if !p.closed {
		p.closed = true
		close(p.stop)
	}
	p.mu.Unlock()
	p.running.Wait()
}

// Get waits for the next page. The caller must close the reader. Until then
// the press may call cutOff, which must make a Send that waits fail.
func (p *Press) Get(ctx context.Context, cutOff func()) (*Reader, error) {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return nil, ErrClosed
	}
	if p.next == nil {
		next := &page{made: make(chan struct{}), err: ErrClosed}
		p.next = next
		p.running.Go(func() { p.make(next) })
	}
	r := &Reader{press: p, page: p.next, cutOff: cutOff}
	p.next.readers = append(p.next.readers, r)
	p.mu.Unlock()

	var err error
	select {
	case <-r.page.made:
		err = r.page.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (p *Press) make(next *page) {
	defer close(next.made)
	for !p.makeRoom() {
		select {
		case <-time.After(10 * time.Millisecond):
		case <-p.stop:
			return
		}
	}
	p.budget.spend(p.stop, func() {
		// As a reader of the page, the press keeps its buffer from being reused.
		self := &Reader{press: p, page: next}
		defer self.Close()
		p.mu.Lock()
		next.text, next.readers = p.buffers.Get().(*bytes.Buffer), append(next.readers, self)
		p.next, p.out = nil, append(p.out, next)
		p.mu.Unlock()
		next.text.Reset()
		next.err = p.render(next.text)
	})
}

// makeRoom reports whether another page may be made. If not, it cuts off the stalled.
func (p *Press) makeRoom() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.out) < maxPages {
		return true
	}
	for _, page := range p.out {
		for _, r := range page.readers {
			if !r.writing.IsZero() && r.stalled+time.Since(r.writing) > maxStall {
				r.cutOff()
			}
		}
	}
	return false
}

// A Reader is one client's hold on a page.
type Reader struct {
	press  *Press
	page   *page
	cutOff func()

	// Under the press's lock.
	writing time.Time     // when the write under way began
	stalled time.Duration // in the earlier ones
}

// Size returns the length of the page.
func (r *Reader) Size() int { return r.page.text.Len() }

// Send writes the page to w, taking turns with the other readers.
func (r *Reader) Send(ctx context.Context, w io.Writer) error {
	for chunk := range slices.Chunk(r.page.text.Bytes(), chunkSize) {
		if err := r.press.budget.sending.WaitN(ctx, len(chunk)); err != nil {
			return err
		}
		if err := r.write(w, chunk); err != nil {
			return err
		}
	}
	return nil
}

func (r *Reader) write(w io.Writer, chunk []byte) error {
	mu := &r.press.mu
	mu.Lock()
	r.writing = time.Now()
	mu.Unlock()
	_, err := w.Write(chunk)
	mu.Lock()
	r.stalled, r.writing = r.stalled+time.Since(r.writing), time.Time{}
	mu.Unlock()
	return err
}

// Close lets go of the page.
func (r *Reader) Close() {
	p, page := r.press, r.page
	p.mu.Lock()
	defer p.mu.Unlock()
	page.readers = slices.DeleteFunc(page.readers, func(other *Reader) bool { return other == r })
	if i := slices.Index(p.out, page); i >= 0 && len(page.readers) == 0 {
		p.out = slices.Delete(p.out, i, i+1)
		p.buffers.Put(page.text)
	}
}
