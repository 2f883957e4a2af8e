package config

import (
	"errors"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"srpd/initiator"
)

// reservationKey refuses a decimal number, which the command line would read as another key.
func (n *node) reservationKey() (initiator.Key, error) {
	if n.kind != unstable.String && (n.kind != unstable.Integer || !strings.HasPrefix(n.text, "0x")) {
		return 0, errors.New(`want hexadecimal digits in quotes, such as "0xa1"`)
	}
	return initiator.ParseKey(n.text)
}
