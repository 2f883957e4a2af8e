package metrics

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/internal/control"
)

const (
	retryListen = 2 * time.Second
	// firstTryTimeout keeps a name server that is away from delaying the daemon's start.
	firstTryTimeout = time.Second
)

// A Server keeps trying to serve at an address, so that a port which is taken stops nothing else.
type Server struct {
	mu  sync.Mutex
	err error
}

// Err says why it is not serving.
func (s *Server) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// setErr reports whether the server had been working.
func (s *Server) setErr(err error) (first bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first, s.err = s.err == nil, err
	return first
}

// Start serves until stop is called.
func (s *Server) Start(address string, h http.Handler, log *zap.Logger) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	tried := make(chan struct{})
	endFirstTry := sync.OnceFunc(func() { close(tried) })
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			l, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
			if err == nil {
				s.setErr(nil)
				log.Info("serving metrics", zap.Stringer("address", l.Addr()))
				endFirstTry()
				err = serve(ctx, l, h, log)
			}
			if ctx.Err() == nil && s.setErr(fmt.Errorf("cannot serve metrics: %w", err)) {
				log.Warn("cannot serve metrics; will keep trying", zap.Error(err))
			}
			endFirstTry()
			select {
			case <-time.After(retryListen):
			case <-ctx.Done():
			}
		}
	})
	select {
	case <-tried:
	case <-time.After(firstTryTimeout):
	}
	return func() { cancel(); running.Wait() }
}

func serve(ctx context.Context, l net.Listener, h http.Handler, log *zap.Logger) error {
	server := &http.Server{Handler: h, ErrorLog: zap.NewStdLog(log)}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return control.ServePublic(server, l)
}
