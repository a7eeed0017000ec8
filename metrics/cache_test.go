package metrics

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// slowCache returns a cache whose pages take the given time, and hold their own number.
func slowCache(cost time.Duration) (c *pageCache, renders *int) {
	renders = new(int)
	return newPageCache(func(w io.Writer) error {
		*renders++
		time.Sleep(cost)
		_, err := fmt.Fprint(w, *renders)
		return err
	}), renders
}

func (c *pageCache) get(ctx context.Context) (page string, err error) {
	err = c.read(ctx, func(text []byte) { page = string(text) })
	return page, err
}

func TestARequestNeverGetsAnOlderPage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := slowCache(time.Millisecond)
		for _, want := range []string{"1", "2", "3"} {
			page, err := c.get(t.Context())
			if page != want || err != nil {
				t.Errorf("got page %q and %v, want page %s", page, err, want)
			}
		}
	})
}

func TestAPageDoesNotChangeWhileItIsRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := slowCache(time.Millisecond)
		err := c.read(t.Context(), func(first []byte) {
			second, err := c.get(t.Context())
			if string(first) != "1" || second != "2" || err != nil {
				t.Errorf("got pages %q and %q, and %v", first, second, err)
			}
		})
		if err != nil {
			t.Error(err)
		}
	})
}

func TestAPageThatNobodyReadsGivesItsBufferToTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := slowCache(time.Millisecond)
		buffers := map[*byte]bool{}
		for range 3 {
			if err := c.read(t.Context(), func(text []byte) { buffers[&text[0]] = true }); err != nil {
				t.Fatal(err)
			}
		}
		if len(buffers) != 1 {
			t.Errorf("three pages used %d buffers", len(buffers))
		}
	})
}

func TestALargePageIsRenderedAboutOnceASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const scrapers, rounds = 20, 10
		c, renders := slowCache(100 * time.Millisecond)
		began := time.Now()
		var scraping sync.WaitGroup
		for range scrapers {
			scraping.Go(func() {
				for range rounds {
					if _, err := c.get(t.Context()); err != nil {
						t.Error(err)
					}
				}
			})
		}
		scraping.Wait()
		seconds := int(time.Since(began).Seconds())
		if *renders > rounds+1 || *renders > seconds+1 || seconds > rounds+1 {
			t.Errorf("%d pages in %d s, for %d rounds of scrapes", *renders, seconds, rounds)
		}
	})
}

func TestARequestStopsWaitingForAHungRendering(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := slowCache(time.Hour)
		var first sync.WaitGroup
		first.Go(func() { _, _ = c.get(t.Context()) })
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := c.get(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		first.Wait()
	})
}
