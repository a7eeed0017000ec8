package metrics

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"ipoibd/ipoib"
)

const loadAddr = "127.0.0.1:9792" // in the test's own namespace

// sourceWithPeers returns a healthy daemon with that many peers. It calls before for each snapshot.
func sourceWithPeers(peers int, before func()) Source {
	link := ipoib.InterfaceStatus{Name: "ib0"}
	for addr := netip.MustParseAddr("198.18.0.1"); len(link.Peers) < peers; addr = addr.Next() {
		link.Peers = append(link.Peers, ipoib.PeerStatus{Address: addr, Listed: true, MTU: 65520, PathMTU: 1024})
	}
	return Source{Health: func() error { return nil }, Status: func() (ipoib.Status, error) {
		before()
		return ipoib.Status{Interfaces: []ipoib.InterfaceStatus{link}}, nil
	}}
}

func serve(t *testing.T, source Source) {
	t.Helper()
	server, err := Listen(loadAddr, source)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Close() })
}

func get(path string, limit time.Duration) error {
	client := http.Client{Timeout: limit, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + loadAddr + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

// openIdle opens n connections that send the given text, and then neither write nor read.
func openIdle(t *testing.T, n int, text string) {
	t.Helper()
	for range n {
		c, err := net.Dial("tcp", loadAddr)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = c.Close() })
		if _, err := io.WriteString(c, text); err != nil {
			t.Fatal(err)
		}
	}
}

func TestIdleConnectionsDelayNoOtherClient(t *testing.T) {
	for name, text := range map[string]string{
		"silent":             "",
		"half a line":        "GET /heal",
		"no body":            "GET /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n",
		"kept alive":         "GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n",
		"waiting for a page": "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			started, release := make(chan struct{}, 200), make(chan struct{})
			serve(t, sourceWithPeers(1, func() {
				started <- struct{}{}
				<-release
			}))
			scraped := make(chan error)
			go func() { scraped <- get("/metrics", requestTimeout) }()
			<-started
			openIdle(t, 200, text)
			if err := get("/healthz", time.Second); err != nil {
				t.Error(err)
			}
			close(release)
			if err := <-scraped; err != nil {
				t.Errorf("a scrape that was under way: %v", err)
			}
		})
	}
}

func TestScrapersShareSnapshots(t *testing.T) {
	const scrapers = 20
	var snapshots atomic.Int64
	serve(t, sourceWithPeers(10, func() {
		snapshots.Add(1)
		time.Sleep(100 * time.Millisecond)
	}))
	var scraping sync.WaitGroup
	for range scrapers {
		scraping.Go(func() {
			if err := get("/metrics", 2*requestTimeout); err != nil {
				t.Error(err)
			}
		})
	}
	scraping.Wait()
	if n := snapshots.Load(); n > scrapers/4 {
		t.Errorf("%d snapshots for %d scrapers", n, scrapers)
	}
}

func TestScrapesBeyondTheLimitAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		h := handler(sourceWithPeers(1, func() { <-release }))
		scrape := func(want int) {
			response := httptest.NewRecorder()
			h.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
			if response.Code != want {
				t.Errorf("status %d, want %d", response.Code, want)
			}
		}
		var scraping sync.WaitGroup
		for range maxScrapes {
			scraping.Go(func() { scrape(http.StatusOK) })
		}
		synctest.Wait()
		scrape(http.StatusServiceUnavailable)
		close(release)
		scraping.Wait()
		scrape(http.StatusOK)
	})
}

func TestAPeerCostsFewAllocations(t *testing.T) {
	const peers = 1024
	h := handler(sourceWithPeers(peers, func() {}))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/metrics", nil))
	runtime.ReadMemStats(&after)
	// The race detector makes sync.Pool drop items, which causes most of these allocations.
	if each := (after.Mallocs - before.Mallocs) / peers; each > 20 {
		t.Errorf("%d allocations for each peer", each)
	}
}

func TestProtobufIsServedOnRequest(t *testing.T) {
	request, response := httptest.NewRequest(http.MethodGet, "/metrics", nil), httptest.NewRecorder()
	request.Header.Set("Accept", string(expfmt.NewFormat(expfmt.TypeProtoDelim)))
	handler(sourceWithPeers(3, func() {})).ServeHTTP(response, request)
	format := expfmt.ResponseFormat(response.Header())
	var family dto.MetricFamily
	for decoder := expfmt.NewDecoder(response.Body, format); family.GetName() != "ipoibd_peer_mtu_bytes"; {
		if err := decoder.Decode(&family); err != nil {
			t.Fatal(err)
		}
	}
	if samples := family.GetMetric(); format.FormatType() != expfmt.TypeProtoDelim || len(samples) != 3 || samples[2].GetGauge().GetValue() != 65520 {
		t.Errorf("%s: %v", format, samples)
	}
}

// nc and socat shut down their sending side after the request, which cancels its context.
func TestAClientThatHalfClosesIsServed(t *testing.T) {
	pause := func() { time.Sleep(20 * time.Millisecond) }
	source := sourceWithPeers(200, pause)
	source.Health = func() error {
		pause()
		return nil
	}
	serve(t, source)
	var clients sync.WaitGroup
	for _, path := range []string{"/metrics", "/metrics", "/metrics", "/healthz"} {
		clients.Go(func() {
			if err := getAndHalfClose(path); err != nil {
				t.Errorf("%s: %v", path, err)
			}
		})
	}
	clients.Wait()
}

func getAndHalfClose(path string) error {
	conn, err := net.Dial("tcp", loadAddr)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, writeErr := fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", path)
	if err := errors.Join(writeErr, conn.(*net.TCPConn).CloseWrite()); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body) // This fails if the body is shorter than stated.
	return err
}

func TestResponsesShareOneRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newMetricsHandler(Source{})
		page := make([]byte, sendBytesPerSecond/100)
		began := time.Now()
		var responses sync.WaitGroup
		for range 10 {
			responses.Go(func() { h.send(io.Discard, page) })
		}
		responses.Wait()
		if took := time.Since(began).Round(10 * time.Millisecond); took != 100*time.Millisecond {
			t.Errorf("a tenth of a second's bytes took %v", took)
		}
	})
}
