package engine

import "srpd/initiator"

// A Command is a change that has no answer. One for a session or disk that is closed does nothing.
type Command struct {
	run func(*Engine) error
}

// Do runs commands in order and in one turn, so no session logs in and no request is served between
// two of them. It stops at the first that fails, which only Adopt can.
func (e *Engine) Do(commands ...Command) (err error) {
	if len(commands) == 0 {
		return nil
	}
	e.loop.Call(func() {
		for _, c := range commands {
			if err = c.run(e); err != nil {
				return
			}
		}
	})
	return err
}

func onSession(id SessionID, f func(*initiator.Session)) Command {
	return Command{func(e *Engine) error {
		if s := e.sessions[id]; s != nil {
			f(s)
		}
		return nil
	}}
}

func onDisk(id initiator.DiskID, f func(*initiator.Disk)) Command {
	return Command{func(e *Engine) error {
		if d := e.disk(id); d != nil {
			f(d.disk)
		}
		return nil
	}}
}

// Connect starts a session. The log calls it by name.
func Connect(id SessionID, name string, t initiator.Target, settings initiator.Settings) Command {
	return Command{func(e *Engine) error {
		s := e.initiator.Connect(t, settings)
		e.sessions[id], e.labels[s] = s, label{id, name}
		return nil
	}}
}

// Rename changes what the log calls a session.
func Rename(id SessionID, name string) Command {
	return Command{func(e *Engine) error {
		if s := e.sessions[id]; s != nil {
			e.labels[s] = label{id, name}
		}
		return nil
	}}
}

// Configure replaces a session's settings.
func Configure(id SessionID, settings initiator.Settings) Command {
	return onSession(id, func(s *initiator.Session) { s.Configure(settings) })
}

// Retune gives a session the optional limits of t.
func Retune(id SessionID, t initiator.Target) Command {
	return onSession(id, func(s *initiator.Session) { s.Retune(t) })
}

// SetEnabled takes a session down for maintenance, or back up.
func SetEnabled(id SessionID, on bool) Command {
	return onSession(id, func(s *initiator.Session) { s.SetEnabled(on) })
}

// Fence holds a disk's writes until no earlier write can land on it.
func Fence(id initiator.DiskID) Command { return onDisk(id, (*initiator.Disk).Fence) }
