package process

import (
	"bufio"
	"io"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

func TestLogNeverWaitsForItsReader(t *testing.T) {
	r, w := io.Pipe()
	log := NewLogger(w, true, zap.NewAtomicLevel())
	log.Warn("first", zap.String("text", "a\nb"))
	for i := range 2*queuedLines + batchBytes { // With nobody reading, this would hang if the logger could block.
		log.Info(strconv.Itoa(i))
	}
	lines := bufio.NewScanner(r)
	if lines.Scan(); lines.Text() != `<4>first {"text": "a\nb"}` {
		t.Fatalf("got %q", lines.Text())
	}
	// Lines that were written together with the first come before the notice.
	for i := 0; lines.Scan() && !strings.Contains(lines.Text(), "lines were dropped"); i++ {
		if !strings.HasPrefix(lines.Text(), "<6>") || i > batchBytes {
			t.Fatalf("got %q", lines.Text())
		}
	}
}

// A wallClock can be stepped, as NTP does to a bad one.
type wallClock struct {
	zapcore.Clock
	step *time.Duration
}

func (c wallClock) Now() time.Time { return time.Now().Round(0).Add(*c.step) }

func TestAStepOfTheWallClockMutesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var step time.Duration
		core, lines := observer.New(zap.InfoLevel)
		log := zap.New(rateLimit(core), zap.WithClock(wallClock{zapcore.DefaultClock, &step})).With(zap.String("disk", "d"))
		for _, step = range []time.Duration{0, -24 * time.Hour, time.Hour} {
			for range 25 {
				log.Info("logged in")
			}
			if got := lines.TakeAll(); len(got) != 20 || !got[0].Time.Equal(time.Now().Add(step)) || len(got[0].Context) != 1 {
				t.Fatalf("after a step of %v: %v", step, got)
			}
			time.Sleep(11 * time.Second)
		}
	})
}
