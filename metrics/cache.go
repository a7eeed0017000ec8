package metrics

import (
	"bytes"
	"context"
	"io"
	"sync/atomic"
	"time"
)

const (
	// After a page has been rendered, the next waits pauseFactor times as long as that took,
	// but no longer than maxPause. A small page is therefore served almost at once, and a large
	// one is rendered about once a second, however many scrapers there are.
	pauseFactor = 20
	maxPause    = time.Second
)

// A pageCache lets concurrent requests share one rendering of a page. A request only gets
// a page whose rendering began after it arrived, so it never sees stale values.
type pageCache struct {
	render func(io.Writer) error

	lock       chan struct{} // a mutex that a request can stop waiting for; it guards the rest
	page       *renderedPage
	began      time.Time
	nextRender time.Time
}

// A renderedPage is the outcome of one rendering. It does not change while it has readers.
type renderedPage struct {
	text    bytes.Buffer
	err     error
	readers atomic.Int32
}

func newPageCache(render func(io.Writer) error) *pageCache {
	return &pageCache{render: render, lock: make(chan struct{}, 1), page: new(renderedPage)}
}

// read calls use with the text of a current page. The text is valid only during that call.
// It returns the rendering's error, or ctx's if ctx ends while another request is rendering.
func (c *pageCache) read(ctx context.Context, use func(text []byte)) error {
	p, err := c.acquire(ctx)
	if err != nil {
		return err
	}
	defer p.readers.Add(-1)
	if p.err == nil {
		use(p.text.Bytes())
	}
	return p.err
}

// acquire returns a current page, and counts the caller as one of its readers.
func (c *pageCache) acquire(ctx context.Context) (*renderedPage, error) {
	arrived := time.Now()
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if !c.began.After(arrived) {
		time.Sleep(time.Until(c.nextRender))
		c.refresh()
	}
	c.page.readers.Add(1)
	return c.page, nil
}

// refresh renders a page. If it can, it reuses the last one's buffer, because megabytes
// of garbage cause garbage collections, and those delay the workers.
func (c *pageCache) refresh() {
	c.began = time.Now()
	if c.page.readers.Load() > 0 {
		size := c.page.text.Len()
		c.page = new(renderedPage)
		c.page.text.Grow(size + size/8)
	}
	c.page.text.Reset()
	c.page.err = c.render(&c.page.text)
	c.nextRender = time.Now().Add(min(pauseFactor*time.Since(c.began), maxPause))
}
