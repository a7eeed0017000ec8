package metrics

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/time/rate"
)

const (
	// maxScrapes is the number of requests for /metrics that are served at once.
	maxScrapes = 128
	// maxHealthChecks is the number of calls of Source.Health that run at once.
	maxHealthChecks = 4

	// Together, the responses to /metrics are sent at no more than sendBytesPerSecond. Otherwise
	// many scrapers of a large page would keep every CPU busy at once, and delay the workers.
	sendBytesPerSecond = 512 << 20
	chunkBytes         = 64 << 10

	timeoutMessage = "the daemon did not answer in time"
)

func handler(source Source) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", ignoreHalfClose(newMetricsHandler(source)))
	mux.Handle("GET /healthz", newHealthHandler(source.Health))
	mux.Handle("GET /readyz", newHealthHandler(func() error {
		if source.Ready == nil {
			return nil
		}
		return source.Ready()
	}))
	if source.Probe != nil {
		mux.Handle("GET /probe", source.Probe)
	}
	return mux
}

// ignoreHalfClose keeps a request's context from ending when the client shuts down its
// sending side, as nc does. The handler must bound its own time.
func ignoreHalfClose(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.ServeHTTP(w, r.WithContext(context.WithoutCancel(r.Context())))
	})
}

// A metricsHandler serves /metrics. It is not promhttp's handler, because that encodes and
// compresses the page for each request, which with thousands of peers delays the workers.
type metricsHandler struct {
	pages    map[expfmt.FormatType]*pageCache
	scrapes  chan struct{} // holds a value for each request in progress
	sendRate *rate.Limiter
}

func newMetricsHandler(source Source) *metricsHandler {
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	h := &metricsHandler{
		pages:    map[expfmt.FormatType]*pageCache{},
		scrapes:  make(chan struct{}, maxScrapes),
		sendRate: rate.NewLimiter(sendBytesPerSecond, 2*chunkBytes),
	}
	for _, format := range []expfmt.FormatType{expfmt.TypeTextPlain, expfmt.TypeProtoDelim, expfmt.TypeProtoText, expfmt.TypeProtoCompact} {
		// No name needs escaping, and the encoder would copy every family to escape it.
		unescaped := expfmt.NewFormat(format).WithEscapingScheme(model.NoEscaping)
		h.pages[format] = newPageCache(func(w io.Writer) error {
			return render(expfmt.NewEncoder(w, unescaped), source, process)
		})
	}
	return h
}

func (h *metricsHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	select {
	case h.scrapes <- struct{}{}:
		defer func() { <-h.scrapes }()
	default:
		http.Error(w, fmt.Sprintf("%d scrapes are already in progress; try again later", maxScrapes), http.StatusServiceUnavailable)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	defer cancel()
	format := expfmt.NegotiateAccept(r.Header, expfmt.DefaultAcceptedFormats()...)
	err := h.pages[format.FormatType()].read(ctx, func(page []byte) {
		w.Header().Set("Content-Type", string(format))
		w.Header().Set("Content-Length", strconv.Itoa(len(page)))
		h.send(w, page)
	})
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		http.Error(w, timeoutMessage, http.StatusServiceUnavailable)
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// send writes a page in chunks, at the rate that all responses share. If it fails, the
// client sees that the page is short.
func (h *metricsHandler) send(w io.Writer, page []byte) {
	for chunk := range slices.Chunk(page, chunkBytes) {
		if err := h.sendRate.WaitN(context.Background(), len(chunk)); err != nil {
			return
		}
		if _, err := w.Write(chunk); err != nil {
			return
		}
	}
}

// render takes a snapshot of the daemon, and encodes it after the metrics of the process.
func render(out expfmt.Encoder, source Source, process prometheus.Gatherer) error {
	status, err := source.Status()
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{&status, source.Version})
	families, err := prometheus.Gatherers{process, registry}.Gather()
	if err != nil {
		return err
	}
	for _, f := range families {
		if err := out.Encode(f); err != nil {
			return err
		}
	}
	return encodePeers(out, status.Interfaces)
}

// newHealthHandler serves /healthz or /readyz, and answers 503 if the check takes too long. A check
// that hangs keeps its slot, so a stuck daemon does not collect a goroutine for each request.
func newHealthHandler(health func() error) http.Handler {
	slots := make(chan struct{}, maxHealthChecks)
	check := func(w http.ResponseWriter, r *http.Request) {
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		case <-r.Context().Done():
			http.Error(w, timeoutMessage, http.StatusServiceUnavailable)
			return
		}
		if err := health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
	return ignoreHalfClose(http.TimeoutHandler(http.HandlerFunc(check), requestTimeout, timeoutMessage+"\n"))
}
