package metrics

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/common/expfmt"

	"ipoibd/internal/pages"
)

// An exposition serves /metrics, with a press for each format that a client
// can ask for. It does not compress, which would cost more than all the rest.
type exposition map[expfmt.FormatType]*pages.Press

func newExposition(source Source) exposition {
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	e, budget := exposition{}, pages.NewBudget()
	for _, format := range []expfmt.FormatType{expfmt.TypeTextPlain, expfmt.TypeProtoDelim, expfmt.TypeProtoText, expfmt.TypeProtoCompact} {
		e[format] = pages.NewPress(budget, func(w io.Writer) error {
			return render(expfmt.NewEncoder(w, expfmt.NewFormat(format)), source, process)
		})
	}
	return e
}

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

func (e exposition) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	format := expfmt.NegotiateAccept(r.Header, expfmt.DefaultAcceptedFormats()...)
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	defer cancel()
	end := excuse(ctx)
	page, err := e[format.FormatType()].Get(ctx, func() { _ = http.NewResponseController(w).SetWriteDeadline(time.Now()) })
	end()
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		http.Error(w, tooLate, http.StatusServiceUnavailable)
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	default:
		defer page.Close()
		w.Header().Set("Content-Type", string(format))
		w.Header().Set("Content-Length", strconv.Itoa(page.Size()))
		_ = page.Send(r.Context(), w) // The client sees that the page is short.
	}
}
