// Package text keeps words from users and targets harmless in terminals, logs and metric labels.
package text

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	xunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode turns a file that a user has typed into UTF-8, by its byte-order mark if it has one.
func Decode(file []byte) []byte {
	decoded, _, _ := transform.Bytes(xunicode.BOMOverride(encoding.Nop.NewDecoder()), file) // It replaces what is malformed.
	return decoded
}

// Clean replaces each invalid byte and each unprintable character, line breaks and tabs included,
// with a question mark.
func Clean(s string) string {
	return strings.Map(func(r rune) rune {
		if r == utf8.RuneError || !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, s)
}

// CleanLines is Clean for a message that may have several lines.
func CleanLines(s string) string {
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		lines[i] = Clean(line)
	}
	return strings.Join(lines, "\n")
}
