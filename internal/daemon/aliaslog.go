package daemon

import (
	"slices"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"srpd/initiator"
)

// logAliases lets any goroutine, the loop too, add a disk's alias to a line of the log.
type logAliases struct {
	// byName has each disk's ID, and its device node or socket.
	byName atomic.Pointer[map[string]string]
}

func (a *logAliases) of(name string) string {
	if all := a.byName.Load(); all != nil {
		return (*all)[name]
	}
	return ""
}

func (a *logAliases) ofDisk(id initiator.DiskID) string { return a.of(string(id)) }

func (a *logAliases) update(v view) {
	all := map[string]string{}
	for id, alias := range v.aliases() {
		all[string(id)] = alias
		if path := v.namesOf(id).path; path != "" {
			all[path], all[socketOf(path)] = alias, alias
		}
	}
	delete(all, "")
	a.byName.Store(&all)
}

// annotate gives a logger that adds the field "alias" where another field names a disk that has one.
func (a *logAliases) annotate(log *zap.Logger) *zap.Logger {
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return aliasCore{Core: core, aliases: a} }))
}

type aliasCore struct {
	zapcore.Core
	aliases *logAliases
	subject string
}

func (c aliasCore) subjectOf(fields []zapcore.Field) string {
	for _, f := range fields {
		if f.Key == "disk" || f.Key == "device" || f.Key == "socket" {
			return f.String
		}
	}
	return c.subject
}

func (c aliasCore) With(fields []zapcore.Field) zapcore.Core {
	return aliasCore{c.Core.With(fields), c.aliases, c.subjectOf(fields)}
}

func (c aliasCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

// Write goes through Check, where the cores below choose what they take.
func (c aliasCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	if alias := c.aliases.of(c.subjectOf(fields)); alias != "" {
		fields = append(slices.Clip(fields), zap.String("alias", alias))
	}
	c.Core.Check(entry, nil).Write(fields...)
	return nil
}
