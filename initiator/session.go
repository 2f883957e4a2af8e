package initiator

import (
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/session"
)

// A Session keeps one Target logged in. The commands call it a path.
type Session struct {
	in    *Initiator
	conn  *session.Session
	table *path.Table
}

// Connect starts a session, which logs in and reconnects until it is closed. Disks appear as its
// LUNs are found.
func (in *Initiator) Connect(t Target, settings Settings) *Session {
	s := &Session{in: in}
	s.conn = in.set.New(t, settings, func(level Level, disk DiskID, message string) {
		in.log(Event{level, s, in.byID[disk], message})
	})
	s.table = in.registry.NewTable(s.conn)
	in.sessions[s.conn] = s
	in.keepTicking()
	s.conn.Start(s.table)
	return s
}

// Target returns what the session logs in to.
func (s *Session) Target() Target { return *s.conn.Target() }

// Up reports whether the session is logged in.
func (s *Session) Up() bool { return s.conn.Up() }

// AwaitLogin calls done once the session is up and has examined its LUNs, or with the reason why not.
// The session keeps trying either way.
func (s *Session) AwaitLogin(done func(error)) { s.conn.AwaitLogin(done) }

// Configure replaces the settings. A LUN that is in use stays so, whatever the new filter says.
func (s *Session) Configure(settings Settings) {
	s.conn.Configure(settings)
	s.table.SettingsChanged()
}

// Retune takes the partition, the local port and the optional limits of t. Those of the connection apply
// from the next login.
func (s *Session) Retune(t Target) {
	s.conn.Retune(t)
	s.table.SettingsChanged()
}

// SetEnabled takes the session down for maintenance, once its commands have ended, or back up.
func (s *Session) SetEnabled(on bool) { s.conn.SetEnabled(on) }

// Rescan examines every LUN again. With acceptSwaps, one that has replaced another becomes a new disk.
// AwaitLogin tells when it has finished.
func (s *Session) Rescan(acceptSwaps bool) { s.table.Rescan(acceptSwaps) }

// Separate makes an unconfirmed LUN a disk of its own, whose ID it keeps.
func (s *Session) Separate(lun LUN) (*Disk, error) {
	p := s.table.Lookup(lun)
	if err := s.in.registry.Separate(p); err != nil {
		return nil, err
	}
	return s.in.diskOf(p), nil
}

// Trace gives the session's latest messages, oldest first, over all its connections.
func (s *Session) Trace() []Message { return s.conn.Trace() }

// Close lets the session's commands end, disconnects, and takes its paths from their disks.
func (s *Session) Close(done func()) {
	s.conn.Close(func() {
		delete(s.in.sessions, s.conn)
		done()
	})
}

func (s *Session) disks() (all []*Disk) {
	for _, p := range s.table.Paths() {
		if d := s.in.diskOf(p); d != nil {
			all = append(all, d)
		}
	}
	return all
}
