package metrics

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"ipoibd/ipoib"
)

// The bounds on what clients can cost.
const (
	requestsPerSecond = 500
	maxInFlight       = 4 // calls of Health
	maxHeaderBytes    = 8 << 10
	requestTimeout    = 5 * time.Second
)

const tooLate = "the daemon did not answer in time"

// Source is what a [Server] reports on. Its functions are called concurrently.
type Source struct {
	// Status takes a snapshot. An error fails the scrape.
	Status func() (ipoib.Status, error)
	// Health says why the daemon is broken, or returns nil. A peer that is down is no such reason.
	Health func() error
	// Probe, if set, serves /probe. It must bound its own time.
	Probe   http.Handler
	Version string
}

// Server serves /metrics, /healthz and /probe over HTTP.
type Server struct {
	http    http.Server
	stopped chan struct{}
}

// Listen starts a server on a TCP address, which the host need not have yet.
func Listen(addr string, source Source) (*Server, error) {
	early := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.SOL_IP, syscall.IP_FREEBIND, 1) })
	}}
	early.SetMultipathTCP(false) // which has no such option in older kernels
	listener, err := early.Listen(context.Background(), "tcp", addr)
	if err != nil {
		return nil, err
	}
	s := &Server{
		http: http.Server{
			Handler:        handler(source),
			ConnContext:    withClient,
			MaxHeaderBytes: maxHeaderBytes,
			ReadTimeout:    requestTimeout, // Also ends idle connections.
			WriteTimeout:   2 * requestTimeout,
			ErrorLog:       log.New(io.Discard, "", 0), // Clients must not be able to fill the log.
		},
		stopped: make(chan struct{}),
	}
	go func() {
		defer close(s.stopped)
		_ = s.http.Serve(newListener(listener))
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
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", newExposition(source))
	mux.Handle("GET /healthz", bounded(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := source.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})))
	pace, probePace := rate.NewLimiter(requestsPerSecond, maxConnections), rate.NewLimiter(requestsPerSecond, maxProbes)
	if source.Probe != nil {
		mux.Handle("GET /probe", source.Probe)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var err error
		if source.Probe != nil && r.URL.Path == "/probe" { // in a queue of its own, or a health check would wait behind hundreds
			defer setAside(r.Context())()
			err = probePace.Wait(r.Context())
		} else {
			end := excuse(r.Context())
			err = pace.Wait(r.Context())
			end()
		}
		if err != nil { // The client has hung up, or half so.
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

// bounded answers 503 if h takes too long. A call of h that hangs keeps its
// place, so a stuck daemon does not gather a goroutine for each request.
func bounded(h http.Handler) http.Handler {
	places := make(chan struct{}, maxInFlight)
	timed := http.TimeoutHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case places <- struct{}{}:
			defer func() { <-places }()
			h.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	}), requestTimeout, tooLate+"\n")
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer excuse(r.Context())()
		timed.ServeHTTP(w, r)
	})
}
