// Package metrics serves the daemon's status to Prometheus. It reads a snapshot at each scrape, so
// the data path does no work for it.
package metrics

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"srpd/internal/control"
	"srpd/internal/text"
	"srpd/transport/ports"
)

const (
	// maxInFlight bounds the memory that callers, who need no credentials, can tie up.
	maxInFlight = 4
	slotTimeout = 5 * time.Second
)

// Handler serves /metrics and /healthz. Both answer 503 if status fails or does not return in time.
func Handler(status func(context.Context) (control.Status, error), sysfs ports.Sysfs) http.Handler {
	process := prometheus.NewRegistry()
	prometheus.WrapRegistererWithPrefix(prefix, process).MustRegister(
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", withStatus(status, func(w http.ResponseWriter, r *http.Request, s control.Status) {
		registry := prometheus.NewRegistry()
		registry.MustRegister(snapshot{s, sysfs})
		// One bad series, such as two names that clean to the same label, must not hide the rest.
		options := promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}
		promhttp.HandlerFor(prometheus.Gatherers{registry, process}, options).ServeHTTP(w, r)
	}))
	mux.Handle("GET /healthz", withStatus(status, func(w http.ResponseWriter, _ *http.Request, _ control.Status) {
		_, _ = io.WriteString(w, "ok\n")
	}))
	return mux
}

func withStatus(status func(context.Context) (control.Status, error), serve func(http.ResponseWriter, *http.Request, control.Status)) http.HandlerFunc {
	slots, probe := make(chan struct{}, maxInFlight), control.NewProbe(status)
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		case <-time.After(slotTimeout):
			http.Error(w, "too many requests at once", http.StatusServiceUnavailable)
			return
		}
		s, err := probe.Status(r.Context())
		if err != nil {
			http.Error(w, "the daemon gave no status: "+text.Clean(err.Error()), http.StatusServiceUnavailable)
			return
		}
		// A caller that stops reading gives up its slot. Not every ResponseWriter has deadlines.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Minute))
		serve(w, r, s)
	}
}
