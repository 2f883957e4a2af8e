package daemon

import (
	"fmt"
	"slices"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/engine"
)

// rename gives the target of a repeated login its new name, or else says why not. It belongs inside the gate.
func (l *login) rename() {
	t := l.paths[0].target
	if l.Name == "" || l.Name == t.name || len(l.undecided) > 0 && t.origin != control.OriginConfig {
		return
	}
	if obstacle := l.model.obstacleToName(t, l.Name); obstacle != "" {
		l.notes = append(l.notes, fmt.Sprintf("%s is not renamed to %s: %s", t.name, l.Name, obstacle))
		return
	}
	l.notes = append(l.notes, fmt.Sprintf("%s is now called %s", t.name, l.Name))
	l.model.update(func(e *edit) {
		e.renameTarget(t, l.Name)
		for _, p := range t.paths { // A [[lun]] may name it now.
			e.send(engine.Configure(p.session, e.settingsOf(p)))
		}
	})
}

func (m *model) obstacleToName(t *target, name string) string {
	switch {
	case t.origin == control.OriginConfig:
		return "it has its name from the config"
	case m.targetNamed(name) != nil || slices.ContainsFunc(m.config.Targets, func(c config.Target) bool { return c.Name == name }):
		return "another target has that name; to make this a path of that one, log out of it first"
	}
	for lun, table := range m.config.LUNs {
		switch {
		case lun.Target == t.name:
			return fmt.Sprintf("the [[lun]] on %v would cease to apply", table.At)
		case table.Alias == name:
			return fmt.Sprintf("the [[lun]] on %v has that alias", table.At)
		}
	}
	return ""
}
