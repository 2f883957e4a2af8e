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
	for i := range 3 * queuedLines { // With nobody reading, this would hang if the logger could block.
		log.Info(strconv.Itoa(i))
	}
	lines := bufio.NewScanner(r)
	if lines.Scan(); lines.Text() != `<4>first {"text": "a\nb"}` {
		t.Fatalf("got %q", lines.Text())
	}
	if lines.Scan(); !strings.Contains(lines.Text(), "lines were dropped") {
		t.Fatalf("got %q", lines.Text())
	}
}
