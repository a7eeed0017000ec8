package metrics

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"ipoibd/ipoib"
)

// The bounds on what clients can cost.
const (
	maxConnections = 64
	maxInFlight    = 4 // for each path
	maxHeaderBytes = 8 << 10
	requestTimeout = 5 * time.Second
)

// Source is what a [Server] reports on. Its functions are called concurrently.
type Source struct {
	// Status takes a snapshot. An error fails the scrape.
	Status func() (ipoib.Status, error)
	// Health says why the daemon is broken, or returns nil. A peer that is down is no such reason.
	Health  func() error
	Version string
}

// Server serves /metrics and /healthz over HTTP.
type Server struct {
	http    http.Server
	stopped chan struct{}
}

// Listen starts a server on a TCP address.
func Listen(addr string, source Source) (*Server, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	s := &Server{
		http: http.Server{
			Handler:        handler(source),
			MaxHeaderBytes: maxHeaderBytes,
			ReadTimeout:    requestTimeout, // Also ends idle connections, which would hold a place.
			WriteTimeout:   2 * requestTimeout,
			ErrorLog:       log.New(io.Discard, "", 0), // Clients must not be able to fill the log.
		},
		stopped: make(chan struct{}),
	}
	go func() {
		defer close(s.stopped)
		_ = s.http.Serve(netutil.LimitListener(listener, maxConnections))
	}()
	return s, nil
}

// Close frees the address and drops all connections, without waiting for requests to end.
func (s *Server) Close() error {
	err := s.http.Close()
	<-s.stopped
	return err
}

func handler(source Source) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collector{source},
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	mux := http.NewServeMux()
	// A compressor costs a megabyte, and saves little on a page this small.
	mux.Handle("GET /metrics", bounded(promhttp.HandlerFor(registry, promhttp.HandlerOpts{DisableCompression: true})))
	mux.Handle("GET /healthz", bounded(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := source.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})))
	return mux
}

// bounded answers 503 if h takes too long. A call of h that hangs keeps its
// place, so a stuck daemon does not gather a goroutine for each scrape.
func bounded(h http.Handler) http.Handler {
	places := make(chan struct{}, maxInFlight)
	return http.TimeoutHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case places <- struct{}{}:
			defer func() { <-places }()
			h.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	}), requestTimeout, "the daemon did not answer in time\n")
}
