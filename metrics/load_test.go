package metrics

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"ipoibd/ipoib"
)

const loadAddr = "127.0.0.1:9792" // in the test's own namespace

// crowded is a healthy daemon with so many peers, which calls before for each snapshot.
func crowded(peers int, before func()) Source {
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

// loiter opens connections that say so much, and then neither write nor read.
func loiter(t *testing.T, n int, say string) {
	t.Helper()
	for range n {
		c, err := net.Dial("tcp", loadAddr)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = c.Close() })
		_, _ = io.WriteString(c, say) // It may have given way already.
	}
}

func TestLoiterersGiveWay(t *testing.T) {
	for name, say := range map[string]string{
		"silent":       "",
		"half a line":  "GET /heal",
		"no body":      "GET /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n",
		"kept alive":   "GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n",
		"never served": "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			asked, release := make(chan struct{}, 200), make(chan struct{})
			serve(t, crowded(1, func() {
				asked <- struct{}{}
				<-release
			}))
			scraped := make(chan error)
			go func() { scraped <- get("/metrics", requestTimeout) }()
			<-asked
			loiter(t, 200, say)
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
	serve(t, crowded(10, func() {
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

func TestAPeerCostsFewAllocations(t *testing.T) {
	const peers = 1024
	h := handler(crowded(peers, func() {}))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/metrics", nil))
	runtime.ReadMemStats(&after)
	// The race detector makes pools forget, which accounts for most of these.
	if each := (after.Mallocs - before.Mallocs) / peers; each > 20 {
		t.Errorf("%d allocations for each peer", each)
	}
}

func TestProtobufIsServedToWhoeverAsks(t *testing.T) {
	request, response := httptest.NewRequest(http.MethodGet, "/metrics", nil), httptest.NewRecorder()
	request.Header.Set("Accept", string(expfmt.NewFormat(expfmt.TypeProtoDelim)))
	handler(crowded(3, func() {})).ServeHTTP(response, request)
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
