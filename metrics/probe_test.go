package metrics

import (
	"net/http"
	"testing"
	"time"
)

// When a fabric fails, every probe waits out its timeout, and so they pile up.
func TestProbesUnderWayKeepTheirConnections(t *testing.T) {
	const probes = 3 * maxConnections
	asked, release := make(chan struct{}, probes), make(chan struct{})
	source := crowded(1, func() {})
	source.Probe = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		asked <- struct{}{}
		<-release
	})
	serve(t, source)
	results := make(chan error, probes)
	for range probes {
		go func() { results <- get("/probe", time.Minute) }()
		<-asked
	}
	loiter(t, 2*maxConnections, "")
	if err := get("/healthz", requestTimeout); err != nil {
		t.Error(err)
	}
	close(release)
	cut := 0
	for range probes {
		if <-results != nil {
			cut++
		}
	}
	if cut > 0 {
		t.Errorf("%d of %d probes were cut off", cut, probes)
	}
}
