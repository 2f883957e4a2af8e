package process

import (
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const (
	queuedLines = 1024
	// syncTimeout keeps a reader that has stopped from holding up the daemon's exit.
	syncTimeout = time.Second
)

// NewLogger returns a logger that never blocks: when w falls behind, lines are dropped and counted.
// For the journal, lines begin with their priority instead of the time.
func NewLogger(w io.Writer, journal bool, level zap.AtomicLevel) *zap.Logger {
	format := zapcore.EncoderConfig{
		MessageKey: "message", LevelKey: "level", TimeKey: "time", ConsoleSeparator: " ",
		EncodeLevel: zapcore.CapitalLevelEncoder, EncodeTime: zapcore.ISO8601TimeEncoder,
		EncodeDuration: zapcore.StringDurationEncoder,
	}
	if journal {
		format.TimeKey, format.EncodeLevel = "", priority
	}
	return zap.New(rateLimit(zapcore.NewCore(zapcore.NewConsoleEncoder(format), newLineQueue(w, journal), level)))
}

// AlsoLogTo has a logger write to w as well, in its own format and under the same limit.
func AlsoLogTo(log *zap.Logger, w io.Writer, format zapcore.Encoder) *zap.Logger {
	q := newLineQueue(w, false)
	core := rateLimit(zapcore.NewCore(format, q, zap.InfoLevel))
	return log.WithOptions(zap.WrapCore(func(first zapcore.Core) zapcore.Core { return zapcore.NewTee(first, core) }))
}

// rateLimit drops a message that has come 20 times in 10 s.
func rateLimit(core zapcore.Core) zapcore.Core {
	return steadyCore{core, zapcore.NewSamplerWithOptions(core, 10*time.Second, 20, 0), time.Now()}
}

// A steadyCore gives the sampler monotonic time. By an entry's own, a wall clock that was stepped back
// would mute a message until it had caught up.
type steadyCore struct {
	zapcore.Core
	sampler zapcore.Core
	began   time.Time
}

func (c steadyCore) With(fields []zapcore.Field) zapcore.Core {
	c.Core = c.Core.With(fields)
	return c
}

func (c steadyCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	steady := entry
	steady.Time = time.Unix(0, 0).Add(time.Since(c.began))
	if c.sampler.Check(steady, nil) == nil {
		return checked
	}
	return c.Core.Check(entry, checked)
}

func newLineQueue(w io.Writer, journal bool) *lineQueue {
	q := &lineQueue{journal: journal, lines: make(chan []byte, queuedLines), synced: make(chan struct{}, 1)}
	go q.drain(w)
	return q
}

func priority(l zapcore.Level, to zapcore.PrimitiveArrayEncoder) {
	n := 3
	if l <= zapcore.WarnLevel {
		n = [...]int{7, 6, 4}[l-zapcore.DebugLevel]
	}
	to.AppendString(fmt.Sprintf("<%d>", n))
}

type lineQueue struct {
	journal bool
	lines   chan []byte // Nil asks for a sign on synced.
	synced  chan struct{}
	dropped atomic.Int64
}

func (q *lineQueue) Write(line []byte) (int, error) {
	own := append([]byte{}, line...)
	if prefix := len("<6>"); q.journal && len(own) > prefix {
		own = append(own[:prefix], own[prefix+1:]...) // The separator would begin the message.
	}
	select {
	case q.lines <- own:
	default:
		q.dropped.Add(1)
	}
	return len(line), nil
}

func (q *lineQueue) Sync() error {
	timeout := time.After(syncTimeout)
	select {
	case q.lines <- nil:
		select {
		case <-q.synced:
		case <-timeout:
		}
	case <-timeout:
	}
	return nil
}

const batchBytes = 16 << 10

// drain ignores errors: there is nowhere left to report them.
func (q *lineQueue) drain(w io.Writer) {
	var batch []byte
	for line := range q.lines {
		// A takeover logs several lines for each device, while I/O waits.
		if batch = append(batch, line...); line != nil && len(q.lines) > 0 && len(batch) < batchBytes {
			continue
		}
		if len(batch) > 0 {
			_, _ = w.Write(batch)
			batch = batch[:0]
		}
		if line == nil {
			select {
			case q.synced <- struct{}{}:
			default:
			}
			continue
		}
		if n := q.dropped.Swap(0); n > 0 {
			_, _ = fmt.Fprintf(w, "%d log lines were dropped because the log was not being read\n", n)
		}
	}
}
