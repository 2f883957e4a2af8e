package inspect

import (
	"strings"
	"testing"
)

func FuzzTopicsGivePlainText(f *testing.F) {
	f.Add([]byte("\x00\x83\x00\x0c\x02\x01\x00\x08\x1b[2J\n\xff\x00x"))
	f.Add([]byte("\xff\xff\xff\xff\x80\x00\x00\x01\x00\x00\x00\xff\x00"))
	f.Add([]byte(strings.Repeat("\x1b", 64)))
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, answer []byte) {
		for _, topic := range Topics {
			for _, field := range topic.Decode(answer) {
				if strings.ContainsFunc(field.Name+field.Value, func(r rune) bool { return r < ' ' || r > '~' }) {
					t.Errorf("%s gives %q", topic.Name, field)
				}
			}
		}
	})
}
