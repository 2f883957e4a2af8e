package session

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

const (
	// A login into a dead wire is given up quickly, so that the next finds the wire as soon as it
	// is back. Now and then one is patient, for a target that is only slow.
	quickLogin   = 1200 * time.Millisecond
	patientLogin = 8 * time.Second
	patientEvery = 16

	// An unused port is asked rarely, after eagerRefusals that allow for a target that is still starting.
	unusedDialEvery = time.Minute
	eagerRefusals   = 7

	// firstLoginLimit bounds the wait of AwaitLogin, and spinUpLimit its wait for a LUN to start.
	firstLoginLimit = 30 * time.Second
	spinUpLimit     = 10 * time.Second
)

// usualIUBytes is the least that Linux asks for, so every target takes it.
const usualIUBytes = 276

type loginState struct {
	took     time.Duration
	timeouts int
	waiters  []loginWaiter
	siblings siblingState
	// target and request are those of the latest login.
	target  Target
	request srp.LoginRequest
	// unused says that the target serves this host on other ports only.
	unused bool
}

type loginWaiter struct {
	since time.Duration
	done  func(error)
}

func (s *Session) iuBytes() int {
	if limit := s.target.MaxIUBytes; limit > 0 {
		return min(usualIUBytes, max(limit, srp.MinIUBytes))
	}
	return usualIUBytes
}

// dialIfDue runs at each tick with no channel.
func (s *Session) dialIfDue(now time.Duration) {
	if now < s.retryAt {
		return
	}
	asked := s.retryAt == 0 // As by Rescan.
	s.login.unused = s.portUnused()
	if s.login.unused && !asked && s.failures >= eagerRefusals && now < s.errAt+unusedDialEvery {
		s.retryAt = now + time.Second // To see whether the other ports still serve.
		return
	}
	s.dial()
}

// portUnused reports whether this port of the target has only ever refused us, while another has let us
// in. Linux's target advertises itself on every port of its adapters, enabled or not.
func (s *Session) portUnused() bool {
	var reject *transport.RejectError
	if s.logins > 0 || s.luns.Len() > 0 || !s.target.Address.Native() || !errors.As(s.err, &reject) || reject.Reason != transport.RejectByConsumer {
		return false
	}
	return slices.ContainsFunc(s.set.byTarget[s.target.TargetID()], (*Session).Up)
}

func (s *Session) dial() {
	s.login.target, s.login.request = s.target, srp.LoginRequest{IUBytes: s.iuBytes(), Target: s.target.TargetID()}

	target, shared, spared := s.target, s.set.Shared, s.siblingsToSpare()
	timeout := min(max(quickLogin, 3*s.login.took), patientLogin)
	if s.logins == 0 && (s.login.timeouts == 0 || s.luns.Len() == 0) || s.login.timeouts%patientEvery == patientEvery-1 {
		timeout = patientLogin
	}
	req := s.dialRequest(timeout, func(local transport.Endpoint) bool {
		return slices.Contains(spared, target.InitiatorID(local)) || shared != nil && shared(target, local)
	})
	s.ch = channel.Dial(s.set.Dialer, req, channel.Config{
		Sched: s.env.Sched, Session: channelEvents{s}, LastTag: &s.env.LastTag, Trace: &s.trace.ring, Request: s.login.request, QueueSize: target.QueueSize,
	})
}

// dialRequest asks for a further channel if evictsNone says so, which it may from any goroutine.
func (s *Session) dialRequest(timeout time.Duration, evictsNone func(transport.Endpoint) bool) transport.DialRequest {
	target, request := s.login.target, s.login.request
	return transport.DialRequest{
		Address: target.Address, Timeout: timeout, AckWait: s.settings.PathTimeout / 2,
		CloseDelayed: func(err error) {
			s.Logf(env.Warn, "the adapter will not free the connection; its disks wait until it does: %v", err)
		},
		PrivateData: func(local transport.Endpoint) []byte {
			r := request
			r.Initiator, r.MultiChannel = target.InitiatorID(local), evictsNone(local)
			if target.Address.Native() {
				return r.Native()
			}
			return r.OverIP()
		},
	}
}

// loginFailed records the failure in words.
func (s *Session) loginFailed(err error) {
	if errors.Is(err, transport.ErrTimeout) {
		s.login.timeouts++
	}
	for errors.Is(err, transport.ErrMemlock) && s.env.Unpin() {
	}
	var reject *transport.RejectError
	if !errors.As(err, &reject) {
		s.attemptFailed(err)
		return
	}
	reason, _ := srp.ParseLoginReject(reject.PrivateData)
	if reject.Reason != transport.RejectByConsumer {
		reason = 0
	}
	s.attemptFailed(&refusal{reject, fmt.Sprintf("%s (initiator port %s, target port %s)",
		s.explain(reject.Reason, reason), s.target.InitiatorID(s.local), s.target.TargetID())})
}

// AwaitLogin calls done once the session is up and has examined its LUNs, or with the reason why
// not. It sits out only stale connections and missing routes, for up to 30 s. The session itself
// keeps trying either way.
func (s *Session) AwaitLogin(done func(error)) {
	s.login.waiters = append(s.login.waiters, loginWaiter{s.env.Now(), done})
	s.env.Sched.Defer(s.ReportLogin)
}

// ReportLogin answers those who wait for a login, if its outcome is known.
func (s *Session) ReportLogin() {
	for len(s.login.waiters) > 0 {
		w := s.login.waiters[0]
		over, err := s.loginOutcome(s.env.Now() - w.since)
		if !over {
			return
		}
		s.login.waiters = s.login.waiters[1:]
		s.env.Sched.Defer(func() { w.done(err) })
	}
}

func (s *Session) loginOutcome(waited time.Duration) (over bool, err error) {
	var reject *transport.RejectError
	passing := errors.Is(s.err, transport.ErrNoRoute) || errors.As(s.err, &reject) && reject.Reason == transport.RejectStale
	switch {
	case s.role >= closing:
		return true, errSessionClosed
	case s.role == disabled:
		return true, errors.New("the path is down for maintenance")
	case s.luns.Scanned():
		return waited >= spinUpLimit || !s.luns.Starting(), nil
	case s.failures > 0 && !passing:
		return true, s.err
	case waited < firstLoginLimit:
		return false, nil
	case s.Up() || s.err == nil:
		return true, fmt.Errorf("%w about its LUNs within %v", transport.ErrTimeout, firstLoginLimit)
	}
	return true, s.err
}
