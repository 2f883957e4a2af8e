package config

import (
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

const maxQuotedBytes = 80

// quote shows a user's text in a message: escaped, and cut if it is long.
func quote(s string) string {
	if len(s) > maxQuotedBytes {
		return strconv.Quote(s[:maxQuotedBytes]) + "..."
	}
	return strconv.Quote(s)
}

// nearest returns the valid word that is most like the given one.
func nearest(word string, valid []string) string {
	word = strings.ToLower(word[:min(len(word), maxQuotedBytes)])
	best, bestCost := "", 0
	for _, v := range valid {
		cost := 2 * levenshtein.ComputeDistance(word, v)
		if len(word) >= 3 && (strings.Contains(v, word) || strings.Contains(word, v)) {
			cost = min(cost, 3) // A shortened or lengthened word is nearer than two typing errors.
		}
		if best == "" || cost < bestCost {
			best, bestCost = v, cost
		}
	}
	return best
}
