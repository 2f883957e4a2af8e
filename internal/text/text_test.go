package text

import "testing"

func TestClean(t *testing.T) {
	for in, want := range map[string]string{
		"":                 "",
		"LIO-ORG disk é":   "LIO-ORG disk é",
		"\x1b[2Jgone":      "?[2Jgone",
		"a\r\nb\tc\x00":    "a??b?c?",
		"\xff\xc2":         "??",
		"\u009b31m":        "?31m", // The one-character form of ESC [.
		"abc\u202edef":     "abc?def",
		"one\u2028two\x7f": "one?two?",
	} {
		if got := Clean(in); got != want {
			t.Errorf("Clean(%q) = %q, want %q", in, got, want)
		}
	}
}

func TestCleanLinesKeepsOnlyLineFeeds(t *testing.T) {
	if got, want := CleanLines("a\r\n\x1bb\n"), "a?\n?b\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
