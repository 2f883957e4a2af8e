package session

import (
	"time"

	"srpd/initiator/internal/env"
	"srpd/transport"
)

// A State says where a session stands with its target.
type State string

// The states of a session.
const (
	Connecting   State = "connecting" // It has never logged in.
	Up           State = "up"
	Reconnecting State = "reconnecting"
	Disabled     State = "disabled"
	Closed       State = "closed"
)

// Status is a snapshot of a session.
type Status struct {
	State State
	// Local is the port of the latest attempt that found a route.
	Local transport.Endpoint
	// Err is the latest failure. It stays after the session has recovered.
	Err    error
	ErrAge time.Duration
	// Scanned says that every LUN on this connection has been examined.
	Scanned bool

	Credits, InFlight int
	// RoundTrip is that of the latest probe, which the target answers without its disks. A busy session sends none.
	RoundTrip  time.Duration
	Reconnects uint64
	// Failures counts attempts to log in that have failed since the last one that worked.
	Failures int
	// Evictions counts the connections in a row that the target has ended within a minute, while taking
	// every login. It does so when another host logs in under the same name.
	Evictions int
	// Unused says that this port of the target has only ever refused logins, while another serves.
	Unused bool
}

// Status returns a snapshot.
func (s *Session) Status() Status {
	now := s.env.Now()
	st := Status{
		Local: s.local, Err: s.err, ErrAge: now - s.errAt, Scanned: s.luns.Scanned(),
		Reconnects: max(s.logins, 1) - 1, Failures: s.failures, Unused: s.login.unused,
	}
	switch {
	case s.role >= closing:
		st.State = Closed
	case s.role == disabled:
		st.State = Disabled
	case s.Up():
		st.State = Up
	case s.logins == 0:
		st.State = Connecting
	default:
		st.State = Reconnecting
	}
	if !s.Up() || now-s.upAt < env.StableAge {
		st.Evictions = s.evictions
	}
	if s.Up() {
		st.Credits, st.InFlight = s.ch.Load()
		st.RoundTrip = s.ch.RoundTrip()
	}
	return st
}
