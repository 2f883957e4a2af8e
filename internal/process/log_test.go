package process

import (
	"bufio"
	"io"
	"strconv"
	"strings"
	"testing"

	"go.uber.org/zap"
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
