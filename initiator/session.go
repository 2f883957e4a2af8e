package initiator

import (
	"errors"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/scsi"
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
	// A connection that dies younger than stableAge is a flap, and younger than briefAge a failure.
	stableAge = time.Minute
	briefAge  = time.Second
	// repeatLogEvery keeps a long outage from flooding the log.
	repeatLogEvery = time.Minute
)

// A role is what a session has been asked to do.
type role uint8

const (
	active   role = iota
	renewing      // End the connection once its commands have, and log in again.
	disabled
	closing
	closed
)

// A Session keeps one Target logged in.
type Session struct {
	in       *Initiator
	target   Target
	settings Settings

	// ch is the only channel, from its dial until its queue pair is dead.
	ch    *channel.Channel
	paths []*lunPath // In LUN order.
	lun0  *channel.Unit
	login loginState
	scan  scanState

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

// Target returns what the session logs in to.
func (s *Session) Target() Target { return s.target }

// Configure replaces the settings. A LUN that is in use stays so, whatever the new filter says.
func (s *Session) Configure(settings Settings) {
	s.settings = settings.withDefaults()
	for _, p := range s.paths {
		if p.disk != nil {
			p.disk.refresh()
		}
		if p.state == PathRefused {
			p.inspectSoon()
		}
	}
	s.listSoon()
}

// Retune takes the partition, the local port and the optional limits of t. Those of the connection apply
// from the next login.
func (s *Session) Retune(t Target) {
	a := &s.target.Address
	a.PKey, a.PortGUID = t.Address.PKey, t.Address.PortGUID
	s.target.MaxIUBytes, s.target.QueueSize, s.target.Address.RetryCount = t.MaxIUBytes, t.QueueSize, t.Address.RetryCount
	s.target.MaxPerLUN, s.target.MaxTransferBytes = t.MaxPerLUN, t.MaxTransferBytes
	s.Configure(s.settings)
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

// renew frees the buffers that the channel holds in quarantine. It lets writes end first, since a
// fence would disturb other hosts, and it does not lose sight of one that is stuck.
func (s *Session) renew() {
	if s.role == active && !s.holdsWrites() {
		s.in.logf(LevelInfo, s, nil, "logging in again, to free the buffers of aborted commands")
		s.setRole(renewing)
	}
}

func (s *Session) holdsWrites() bool {
	return slices.ContainsFunc(s.paths, func(p *lunPath) bool { return p.unit.HoldsWrites() })
}

// Close lets the session's commands end, disconnects, and takes its paths from their disks.
func (s *Session) Close(done func()) {
	if s.role == closed {
		s.in.sched.Defer(done)
		return
	}
	s.whenClosed = append(s.whenClosed, done)
	s.setRole(closing)
}

func (s *Session) setRole(r role) {
	s.role, s.drainBy = r, s.in.now()+drainTimeout
	for _, p := range s.paths {
		p.Wake()
	}
	s.in.changed.Soon()
	s.in.sched.Defer(s.tick)
}

func (s *Session) stopping() bool { return s.role != active }

// Up reports whether the session is logged in.
func (s *Session) Up() bool { return s.ch != nil && s.ch.Up() }

func (s *Session) tick() {
	now := s.in.now()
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
	case s.stopping():
		busy := slices.ContainsFunc(s.paths, func(p *lunPath) bool { return p.unit.InFlight() > 0 && !p.unit.Stalled() })
		if !busy || now >= s.drainBy {
			s.ch.Fail(nil)
		}
	case s.ch.Up():
		s.ch.Watch(now)
		s.tickScan(now)
	}
	s.reportLogin()
}

func (s *Session) timeouts() channel.Timeouts {
	return channel.Timeouts{Command: s.settings.CommandTimeout, Path: s.settings.PathTimeout}
}

// channelEvents keeps a channel's calls out of the session's exported methods.
type channelEvents struct{ s *Session }

func (e channelEvents) Timeouts() channel.Timeouts                       { return e.s.timeouts() }
func (e channelEvents) Routed(local transport.Endpoint)                  { e.s.local = local }
func (e channelEvents) LoggedIn(took time.Duration)                      { e.s.connected(took) }
func (e channelEvents) LoginFailed(err error)                            { e.s.loginFailed(err) }
func (e channelEvents) Lost(age time.Duration, err error)                { e.s.lost(age, err) }
func (e channelEvents) AsyncEvent(lun descriptors.LUN, sense scsi.Sense) { e.s.asyncEvent(lun, sense) }

func (e channelEvents) Dead() {
	e.s.ch = nil
	e.s.tick()
}

func (e channelEvents) ProbeLUN() descriptors.LUN { return e.s.idleUnit().LUN() }

// connected runs when a channel has come up.
func (s *Session) connected(took time.Duration) {
	s.login.took, s.login.timeouts, s.login.unused = took, 0, false
	s.logins, s.upAt = s.logins+1, s.in.now()
	s.failures, s.loggedAt, s.trustedAt = 0, 0, 0
	if s.flaps > 1 {
		s.trustedAt = s.in.now() + time.Second<<min(s.flaps-1, 6)
	}
	s.in.logf(LevelInfo, s, nil, "logged in from %s", s.local.Port)
	s.resetScan()
	for _, p := range s.paths {
		p.setState(PathChecking, "")
	}
	s.startScan()
	s.in.changed.Soon()
}

// lost runs the moment that a channel which was up fails. err is nil if we ended it.
func (s *Session) lost(age time.Duration, err error) {
	for _, p := range s.paths {
		p.channelLost()
	}
	s.lun0.ChannelLost()
	s.resetScan()
	s.in.changed.Soon()
	s.login.siblings.channelLost(s.in.now(), err)
	if s.evictions++; age >= stableAge || !endedByTarget(err) {
		s.evictions = 0
	}
	if err == nil {
		return
	}
	s.err, s.errAt = err, s.in.now()
	s.in.logf(LevelWarn, s, nil, "connection lost: %v", err)
	s.logTrace()
	if s.flaps++; age >= stableAge {
		s.flaps = 1
	}
	if age >= briefAge {
		s.setbacks = 0
	}
	s.backOff()
}

// attemptFailed runs when a login has failed for a reason that negotiation cannot mend.
func (s *Session) attemptFailed(err error) {
	now := s.in.now()
	news := s.err == nil || s.err.Error() != err.Error()
	if s.failures == 0 || news && now-s.loggedAt >= repeatLogEvery {
		s.loggedAt = now
		s.in.logf(LevelWarn, s, nil, "cannot log in: %v", err)
	}
	s.err, s.errAt = err, now
	s.failures, s.evictions = s.failures+1, 0
	s.login.unused = s.portUnused()
	s.backOff()
	s.reportLogin()
}

// backOff lets the first retry go at once.
func (s *Session) backOff() {
	s.retryAt = 0
	if s.setbacks++; s.setbacks > 1 {
		limit := maxBackOff
		if len(s.paths) == 0 {
			limit = max(maxIdleBackOff, idleDialEvery*time.Duration(len(s.in.sessions)))
		}
		wait := min(firstBackOff<<min(s.setbacks-2, 16), limit)
		s.retryAt = s.in.now() + wait - time.Duration(s.in.random.Int64N(int64(wait/4)))
	}
}

var errSessionClosed = errors.New("the session was closed")

func (s *Session) finish() {
	s.role = closed
	for _, p := range s.paths {
		s.in.forgetUnconfirmed(p)
		p.unbind()
	}
	s.paths = nil
	s.in.sessions = without(s.in.sessions, s)
	s.in.changed.Soon()
	for _, done := range s.whenClosed {
		done()
	}
}

// Status returns a snapshot.
func (s *Session) Status() SessionStatus {
	st := SessionStatus{
		Local: s.local, Err: s.err, ErrAge: s.in.now() - s.errAt, Scanned: s.scan.stage == scanDone,
		Reconnects: max(s.logins, 1) - 1, Failures: s.failures, Unused: s.login.unused,
	}
	switch {
	case s.role >= closing:
		st.State = SessionClosed
	case s.role == disabled:
		st.State = SessionDisabled
	case s.Up():
		st.State = SessionUp
	case s.logins == 0:
		st.State = SessionConnecting
	default:
		st.State = SessionReconnecting
	}
	if !s.Up() || s.in.now()-s.upAt < stableAge {
		st.Evictions = s.evictions
	}
	if s.Up() {
		st.Credits, st.InFlight, st.RoundTrip = s.ch.Credits(), s.ch.InFlight(), s.ch.RoundTrip()
	}
	for _, p := range s.paths {
		st.Paths = append(st.Paths, p.status())
	}
	return st
}
