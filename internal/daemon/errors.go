package daemon

import (
	"fmt"

	"srpd/internal/control"
	"srpd/internal/text"
)

var errStopping = &control.Error{Code: control.CodeFailed, Message: "the daemon is stopping"}

func failure(code control.Code, format string, args ...any) error {
	return &control.Error{Code: code, Message: text.Clean(fmt.Sprintf(format, args...))}
}

func invalid(format string, args ...any) error { return failure(control.CodeInvalid, format, args...) }

func notFound(format string, args ...any) error {
	return failure(control.CodeNotFound, format, args...)
}
