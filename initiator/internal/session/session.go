// Package session keeps one target port logged in. Each login makes a group of channels, which is thrown away at
// its first fault. The package knows nothing of LUNs but what their table tells it.
package session

import (
	"errors"
	"fmt"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/step"
	"srpd/internal/backoff"
	"srpd/transport"
)

const (
	firstBackOff = 50 * time.Millisecond
	maxBackOff   = 800 * time.Millisecond
	// maxIdleBackOff applies while no disk waits for the session. Many such sessions wait longer, so
	// that together they dial once in idleDialEvery.
	maxIdleBackOff = 3 * time.Second
	idleDialEvery  = 20 * time.Millisecond
	// drainTimeout is how long a session that is told to stop waits for its commands.
	drainTimeout = 5 * time.Second
	// A connection that dies younger than env.StableAge is a flap, and younger than briefAge a failure.
	briefAge = time.Second
	// repeatLogEvery keeps a long outage from flooding the log.
	repeatLogEvery = time.Minute
)

// probation is how long a session that keeps flapping is passed over after a login.
var probation = backoff.Schedule{First: 2 * time.Second, Limit: 64 * time.Second}

// A role is what a session has been asked to do.
type role uint8

const (
	active   role = iota
	renewing      // End the connection once its commands have, and log in again.
	disabled
	closing
	closed
)

// LUNs is the table of a session's LUNs.
type LUNs interface {
	LoggedIn()
	ChannelLost()
	// Tick runs while the session is up, and Wake when it is asked to stop or to go on.
	Tick(now time.Duration)
	Wake()
	Closed()
	// AsyncEvent passes on sense data that came with no command.
	AsyncEvent(descriptors.LUN, scsi.Sense)
	// ProbeLUN names the LUN that is likeliest to answer.
	ProbeLUN() descriptors.LUN

	Len() int
	Inventory() Inventory
	// Scanned says that every LUN on this connection has been examined, and Starting that one may be ready soon.
	Scanned() bool
	Starting() bool
	// Busy says that commands are in flight and may end, and HoldsWrites that aborted writes are running still.
	Busy() bool
	HoldsWrites() bool
}

// A Set is the sessions of one initiator.
type Set struct {
	Env    *env.Env
	Dialer transport.Dialer
	// Shared, if set, reports whether another initiator on this host may be logged in under the same port IDs.
	Shared func(Target, transport.Endpoint) bool
	// Changed, if set, is called once a turn at most for each session.
	Changed func(*Session)
	all     []*Session
	// byTarget spares each login a search of thousands of sessions.
	byTarget map[PortID][]*Session
}

// A Log takes a session's lines. The disk is empty unless the line concerns one.
type Log func(level env.Level, disk env.DiskID, message string)

// New adds a session, which does nothing until Start.
func (set *Set) New(t Target, settings policy.Settings, log Log) *Session {
	s := &Session{env: set.Env, set: set, target: t, settings: settings.WithDefaults(), Log: log}
	s.Changed.Bind(s.env.Sched, func() {
		if set.Changed != nil {
			set.Changed(s)
		}
	})
	set.all = append(set.all, s)
	if set.byTarget == nil {
		set.byTarget = map[PortID][]*Session{}
	}
	set.byTarget[t.TargetID()] = append(set.byTarget[t.TargetID()], s)
	return s
}

func (set *Set) remove(s *Session) {
	id := s.target.TargetID()
	set.all, set.byTarget[id] = env.Without(set.all, s), env.Without(set.byTarget[id], s)
	if len(set.byTarget[id]) == 0 {
		delete(set.byTarget, id)
	}
}

// All lists them, oldest first. The slice is replaced, never edited, when one leaves.
func (set *Set) All() []*Session { return set.all }

// A Session keeps one Target logged in.
type Session struct {
	Log Log
	// Changed tells the caller that the session, or one of its paths, has changed state.
	Changed step.Step

	env      *env.Env
	set      *Set
	target   Target
	settings policy.Settings
	// ch is there from its dial until its queue pairs are dead.
	ch    *channel.Group
	luns  LUNs
	login loginState

	role       role
	drainBy    time.Duration
	whenClosed []func()

	retryAt   time.Duration
	failures  int
	setbacks  int // Failed logins and brief connections in a row.
	flaps     int
	evictions int
	// trustedAt is when a session that has been flapping may carry I/O beside a steady one.
	trustedAt time.Duration
	logins    uint64
	upAt      time.Duration

	local    transport.Endpoint
	trace    trace
	err      error
	errAt    time.Duration
	loggedAt time.Duration
}

// Start has it log in later in this turn, so that the caller can first disable it or give it disks.
func (s *Session) Start(luns LUNs) {
	s.luns = luns
	s.env.Sched.Defer(s.Tick)
}

// Target is what the session logs in to. The caller must not change it.
func (s *Session) Target() *Target { return &s.target }

// Settings are those in force. The caller must not change them.
func (s *Session) Settings() *policy.Settings { return &s.settings }

// Configure replaces them.
func (s *Session) Configure(settings policy.Settings) { s.settings = settings.WithDefaults() }

// Channels may be used while the session is up.
func (s *Session) Channels() *channel.Group { return s.ch }

// Local is the port of the latest attempt that found a route.
func (s *Session) Local() transport.Endpoint { return s.local }

// Flapping reports whether a steady session should carry the I/O instead.
func (s *Session) Flapping() bool { return s.env.Now() < s.trustedAt }

// Returning reports whether the session has lost its channel, and no login has failed since.
func (s *Session) Returning() bool { return !s.Up() && !s.Stopping() && s.failures == 0 }

// DialNow cuts a back-off short.
func (s *Session) DialNow() { s.retryAt = 0 }

// Logf logs a line that concerns no disk.
func (s *Session) Logf(level env.Level, format string, args ...any) {
	s.Log(level, "", fmt.Sprintf(format, args...))
}

// A Login is one connection of a session. The zero value is none.
type Login struct {
	s *Session
	n uint64
}

// Login names the present connection, for whoever must know whether an answer can still come.
func (s *Session) Login() Login { return Login{s, s.logins} }

// Up reports whether that connection still stands.
func (l Login) Up() bool { return l.s != nil && l.s.Up() && l.s.logins == l.n }

// Retune takes the partition, the local port and the optional limits of t. Those of the connection apply
// from the next login.
func (s *Session) Retune(t Target) {
	a := &s.target.Address
	a.PKey, a.PortGUID = t.Address.PKey, t.Address.PortGUID
	s.target.MaxIUBytes, s.target.QueueSize, s.target.Address.RetryCount = t.MaxIUBytes, t.QueueSize, t.Address.RetryCount
	s.target.MaxPerLUN, s.target.MaxTransferBytes, s.target.Channels = t.MaxPerLUN, t.MaxTransferBytes, t.Channels
}

// SetEnabled takes the session down for maintenance, once its commands have ended, or back up.
func (s *Session) SetEnabled(on bool) {
	s.retryAt, s.setbacks, s.flaps = 0, 0, 0
	switch {
	case s.role >= closing:
	case on:
		s.setRole(active)
	default:
		s.setRole(disabled)
	}
}

// Renew frees the buffers that the channel holds in quarantine. It lets writes end first, since a
// fence would disturb other hosts, and it does not lose sight of one that is stuck.
func (s *Session) Renew() {
	if s.role == active && !s.luns.HoldsWrites() {
		s.Logf(env.Info, "logging in again, to free the buffers of aborted commands")
		s.setRole(renewing)
	}
}

// Close lets the session's commands end, disconnects, and takes its paths from their disks.
func (s *Session) Close(done func()) {
	if s.role == closed {
		s.env.Sched.Defer(done)
		return
	}
	s.whenClosed = append(s.whenClosed, done)
	s.setRole(closing)
}

func (s *Session) setRole(r role) {
	s.role, s.drainBy = r, s.env.Now()+drainTimeout
	s.luns.Wake()
	s.Changed.Soon()
	s.env.Sched.Defer(s.Tick)
}

// Stopping reports whether the session takes no new commands.
func (s *Session) Stopping() bool { return s.role != active }

// Up reports whether the session is logged in.
func (s *Session) Up() bool { return s.ch != nil && s.ch.Up() }

// Tick dials, watches the channel, or ends it.
func (s *Session) Tick() {
	now := s.env.Now()
	switch {
	case s.role == closed:
	case s.ch == nil && s.role == closing:
		s.finish()
	case s.ch == nil && s.role == renewing:
		s.setRole(active)
	case s.ch == nil:
		if s.role == active {
			s.dialIfDue(now)
		}
	case s.Stopping():
		if !s.luns.Busy() || now >= s.drainBy {
			s.ch.Fail(nil)
		}
	case s.ch.Up():
		s.ch.Watch(now)
		s.luns.Tick(now)
		s.widen()
	}
	s.ReportLogin()
}

func (s *Session) timeouts() channel.Timeouts {
	return channel.Timeouts{Command: s.settings.CommandTimeout, Path: s.settings.PathTimeout}
}

// channelEvents keeps a channel's calls out of the session's exported methods.
type channelEvents struct{ s *Session }

func (e channelEvents) Timeouts() channel.Timeouts        { return e.s.timeouts() }
func (e channelEvents) Routed(local transport.Endpoint)   { e.s.local = local }
func (e channelEvents) LoggedIn(took time.Duration)       { e.s.connected(took) }
func (e channelEvents) LoginFailed(err error)             { e.s.loginFailed(err) }
func (e channelEvents) Lost(age time.Duration, err error) { e.s.lost(age, err) }
func (e channelEvents) AsyncEvent(lun descriptors.LUN, sense scsi.Sense) {
	e.s.luns.AsyncEvent(lun, sense)
}

func (e channelEvents) Dead() {
	e.s.ch = nil
	e.s.Tick()
}

func (e channelEvents) ProbeLUN() descriptors.LUN { return e.s.luns.ProbeLUN() }

// connected runs when a channel has come up.
func (s *Session) connected(took time.Duration) {
	s.login.took, s.login.timeouts, s.login.unused = took, 0, false
	s.logins, s.upAt = s.logins+1, s.env.Now()
	s.failures, s.loggedAt, s.trustedAt = 0, 0, 0
	if s.flaps > 1 {
		s.trustedAt = s.env.Now() + probation.After(s.flaps-1)
	}
	s.Logf(env.Info, "logged in from %s", s.local.Port)
	s.luns.LoggedIn()
	s.Changed.Soon()
}

// lost runs the moment that a channel which was up fails. err is nil if we ended it.
func (s *Session) lost(age time.Duration, err error) {
	s.luns.ChannelLost()
	s.Changed.Soon()
	s.login.siblings.channelLost(s.env.Now(), err)
	s.evictions++
	if age >= env.StableAge || !endedByTarget(err) {
		s.evictions = 0
	}
	if err == nil {
		return
	}
	s.err, s.errAt = err, s.env.Now()
	s.Logf(env.Warn, "connection lost: %v", err)
	s.logTrace()
	s.flaps++
	if age >= env.StableAge {
		s.flaps = 1
	}
	if age >= briefAge {
		s.setbacks = 0
	}
	s.backOff()
}

// attemptFailed runs when a login has failed for a reason that negotiation cannot mend.
func (s *Session) attemptFailed(err error) {
	now := s.env.Now()
	news := s.err == nil || s.err.Error() != err.Error()
	if s.failures == 0 || news && now-s.loggedAt >= repeatLogEvery {
		s.loggedAt = now
		s.Logf(env.Warn, "cannot log in: %v", err)
	}
	if s.failures == 0 {
		s.Changed.Soon()
	}
	s.err, s.errAt = err, now
	s.failures, s.evictions = s.failures+1, 0
	s.login.unused = s.portUnused()
	s.backOff()
	s.ReportLogin()
}

// backOff lets the first retry go at once.
func (s *Session) backOff() {
	s.retryAt = 0
	s.setbacks++
	if s.setbacks > 1 {
		limit := maxBackOff
		if s.luns.Len() == 0 {
			limit = max(maxIdleBackOff, idleDialEvery*time.Duration(len(s.set.all)))
		}
		wait := backoff.Schedule{First: firstBackOff, Limit: limit}.After(s.setbacks - 1)
		s.retryAt = s.env.Now() + wait - time.Duration(s.env.Random.Int64N(int64(wait/4)))
	}
}

var errSessionClosed = errors.New("the session was closed")

func (s *Session) finish() {
	s.role = closed
	s.luns.Closed()
	s.set.remove(s)
	for _, done := range s.whenClosed {
		done()
	}
}
