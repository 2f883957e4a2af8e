package daemon

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"go.uber.org/zap"

	"srpd/internal/control"
	"srpd/internal/export"
)

const loggedMessages = 16

// end remembers and exports what the login has found, or else leaves nothing of it behind.
func (l *login) end(ctx context.Context, outcome error) (exports []export.Export, err error) {
	ctx = context.WithoutCancel(ctx) // A tentative path has to be decided, even if the caller has gone.
	err = l.model.gate.do(ctx, func() error { return l.decide(outcome) })
	if err == nil {
		exports, err = l.awaitExports(ctx)
	}
	if errors.Is(err, errStopping) {
		return nil, err
	} else if err != nil {
		l.undo(ctx, err)
		return nil, err
	}
	return exports, l.model.gate.do(ctx, func() error {
		l.model.update(func(e *edit) { e.allowAutoLogin(l.name) })
		l.reconciler.poke()
		for _, p := range l.paths {
			if warning := l.reconciler.clashOf(p); warning != "" {
				l.notes = append(l.notes, warning)
			}
		}
		return nil
	})
}

// decide belongs inside the gate.
func (l *login) decide(outcome error) error {
	l.before = l.copyTargets()
	err := l.decideTentative(cmp.Or(outcome, l.checkReadOnly(l.model.view())))
	l.accepted = err == nil
	if l.accepted {
		l.rename()
	}
	l.after = l.copyTargets()
	l.modified = len(l.decided) > 0
	for t, was := range l.before {
		l.modified = l.modified || !t.sameChoices(was)
	}
	return err
}

func (l *login) copyTargets() map[*target]target {
	copies := map[*target]target{}
	for _, p := range l.paths {
		copies[p.target] = *p.target
	}
	return copies
}

// sameChoices compares what a login can change.
func (t *target) sameChoices(o target) bool {
	return t.name == o.name && t.origin == o.origin && t.sharing == o.sharing
}

func (l *login) awaitExports(ctx context.Context) (exports []export.Export, err error) {
	// Of its other failures, what concerns this login shows below.
	if err := l.reconciler.await(ctx); errors.Is(err, errStopping) {
		return nil, err
	}
	if l.modified || l.sharing != "" {
		if err := l.saver.await(ctx); err != nil {
			return nil, err
		}
	}
	l.model.inspect(func(v view) { exports, err = v.exportsOf(l.paths) })
	return exports, err
}

// undo logs out of the paths of a login that has failed. It spares a device that is in use, as one can be
// that the login took over.
func (l *login) undo(ctx context.Context, cause error) {
	l.logFailure(cause)
	var stored []*path
	wait := func() {}
	_ = l.model.gate.do(ctx, func() error {
		l.model.update(func(e *edit) { e.revertTargets(l.before, l.after) })
		var unexported []*path
		for _, p := range l.decided {
			if p.stage == tentative && p.logins == 0 {
				unexported = append(unexported, p)
			} else if p.stage == accepted && l.accepted {
				stored = append(stored, p)
			}
		}
		l.model.update(func(e *edit) { wait = e.disconnect(unexported, nil) })
		return nil
	})
	wait()
	if len(stored) == 0 {
		return
	}
	_, _ = l.remover.remove(ctx, removalRequest{mode: undoing, choose: func(view) ([]selection, error) {
		return []selection{{paths: slices.DeleteFunc(slices.Clone(stored), l.claimedByReload)}}, nil
	}})
}

// claimedByReload reports whether the config has come to list a path since the login accepted it.
func (l *login) claimedByReload(p *path) bool {
	_, same := l.after[p.target]
	return !same && p.target.origin == control.OriginConfig
}

// logFailure keeps what undo is about to discard.
func (l *login) logFailure(err error) {
	l.log.Warn(l.name+": login failed", zap.Error(err))
	for _, p := range l.decided {
		var lines []string
		trace := l.model.engine.Trace(p.session)
		for _, m := range trace[max(len(trace)-loggedMessages, 0):] {
			lines = append(lines, m.String())
		}
		if len(lines) > 0 {
			l.log.Info(p.name + ": its last messages: " + strings.Join(lines, " | "))
		}
	}
}

// decideTentative takes the login's outcome so far. It returns the outcome now.
func (l *login) decideTentative(err error) error {
	l.model.update(func(e *edit) {
		for _, p := range l.undecided {
			if e.leaveLogin(p, err == nil) {
				l.decided = append(l.decided, p)
			}
		}
		if err == nil && slices.ContainsFunc(l.paths, func(p *path) bool { return p.stage == loggedOut || p.isLeaving() }) {
			err = errors.New("the target was logged out meanwhile")
		}
		if err == nil {
			for _, p := range l.paths {
				if e.keepAsLogin(p.target); l.sharing != "" && p.target.origin != control.OriginConfig {
					e.setSharing(p.target, l.sharing)
				}
			}
		}
	})
	return err
}

// checkReadOnly refuses a read-only path to a device that may be mounted for writing.
func (l *login) checkReadOnly(v view) error {
	if !slices.ContainsFunc(l.undecided, func(p *path) bool { return p.stage == tentative && p.target.effective().ReadOnly }) {
		return nil
	}
	for _, id := range v.disksOf(l.undecided) {
		if e := v.devices[id].export; e != nil && !v.snapshot.Disk(id).ReadOnly {
			return invalid("%s is the same disk, and is logged in for writing; log out of it first", e.Path())
		}
	}
	return nil
}
