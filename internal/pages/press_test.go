package pages

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// fetch returns a page, or fails the test.
func fetch(t *testing.T, p *Press) []byte {
	var text bytes.Buffer
	r, err := p.Get(t.Context(), func() { t.Error("a prompt reader was cut off") })
	if err == nil {
		defer r.Close()
		err = r.Send(t.Context(), &text)
	}
	if err != nil {
		t.Error(err)
	}
	return text.Bytes()
}

// numbered makes pages that are full of their own number.
func numbered(made *atomic.Int64, size int) *Press {
	return NewPress(NewBudget(), func(w io.Writer) error {
		_, err := w.Write(bytes.Repeat([]byte{byte(made.Add(1))}, size))
		return err
	})
}

func TestPagesAreFreshWholeAndPaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, readers, each = 4 * chunkSize, 20, 5
		var (
			made    atomic.Int64
			reading sync.WaitGroup
		)
		p, began := numbered(&made, size), time.Now()
		for range readers {
			reading.Go(func() {
				for range each {
					before := made.Load()
					if page := fetch(t, p); len(page) != size || int64(page[0]) <= before || bytes.Count(page, page[:1]) != size {
						t.Errorf("a page is cut, mixed, or no later than number %d", before)
					}
				}
			})
		}
		reading.Wait()
		if rate := size * readers * each / time.Since(began).Seconds(); rate > 1.01*bytesPerSecond {
			t.Errorf("sent %.0f bytes a second", rate)
		}
	})
}

func TestWorkIsRationed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const cost = 30 * time.Millisecond
		b, began := NewBudget(), time.Now()
		work := func() { b.spend(nil, func() { time.Sleep(cost) }) }
		for range 3 {
			work()
		}
		if took := time.Since(began); took != 3*cost {
			t.Errorf("three pages after a rest took %v", took)
		}
		for range 197 {
			work()
		}
		if share := 200 * cost.Seconds() / time.Since(began).Seconds(); share < 0.09 || share > 0.11 {
			t.Errorf("worked for %.2f of the time", share)
		}
		b.spend(nil, func() { time.Sleep(time.Hour) })
		began = time.Now()
		if work(); time.Since(began) > maxDebt+cost {
			t.Errorf("rested for %v after a page that hung", time.Since(began))
		}
	})
}

func TestStalledReadersGiveWayOnlyWhenThereIsNoRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var made, cut atomic.Int64
		p := numbered(&made, 100)
		for range maxPages {
			fetch(t, p)
			_, unread := io.Pipe()
			r, err := p.Get(t.Context(), func() { _ = unread.Close() })
			if err != nil {
				t.Fatal(err)
			}
			go func() {
				defer r.Close()
				if r.Send(t.Context(), unread) != nil {
					cut.Add(1)
				}
			}()
			time.Sleep(time.Minute)
		}
		if cut.Load() != 0 {
			t.Error("a reader was cut off for nobody's sake")
		}
		began := time.Now()
		if fetch(t, p); time.Since(began) > maxStall || cut.Load() != maxPages {
			t.Errorf("a new reader waited %v, and %d gave way", time.Since(began), cut.Load())
		}
		p.Close()
		if _, err := p.Get(t.Context(), nil); !errors.Is(err, ErrClosed) {
			t.Errorf("after Close: %v", err)
		}
	})
}
