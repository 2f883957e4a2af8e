package initiator

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"srpd/initiator/internal/channel"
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

// iuSizes are what Linux, illumos and old illumos take, and the least that Linux asks for. A target
// does not say what its limit is, so we step down.
var iuSizes = []int{8260, 4160, 960, 276}

type loginState struct {
	step     int // Into iuSizes.
	took     time.Duration
	timeouts int
	waiters  []loginWaiter
	siblings siblingState
	// unused says that the target serves this host on other ports only.
	unused bool
}

type loginWaiter struct {
	since time.Duration
	done  func(error)
}

func (s *Session) iuBytes() int {
	if limit := s.target.MaxIUBytes; limit > 0 {
		return min(iuSizes[s.login.step], max(limit, srp.MinIUBytes))
	}
	return iuSizes[s.login.step]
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
	if s.logins > 0 || len(s.paths) > 0 || !s.target.Address.Native() || !errors.As(s.err, &reject) || reject.Reason != transport.RejectByConsumer {
		return false
	}
	return slices.ContainsFunc(s.in.sessions, func(o *Session) bool { return o.Up() && o.target.TargetID() == s.target.TargetID() })
}

func (s *Session) dial() {
	target, shared := s.target, s.in.opts.Shared
	request := srp.LoginRequest{IUBytes: s.iuBytes(), Target: target.TargetID()}
	request.Immediate = request.IUBytes >= srp.ImmediateOffset+512

	spared := s.siblingsToSpare()
	timeout := min(max(quickLogin, 3*s.login.took), patientLogin)
	if s.logins == 0 && (s.login.timeouts == 0 || len(s.paths) == 0) || s.login.timeouts%patientEvery == patientEvery-1 {
		timeout = patientLogin
	}

	s.ch = channel.Dial(s.in.dialer, transport.DialRequest{
		Address: target.Address, Timeout: timeout, AckWait: s.settings.PathTimeout / 2,
		CloseDelayed: func(err error) {
			s.in.logf(LevelWarn, s, nil, "the adapter will not free the connection; its disks wait until it does: %v", err)
		},
		PrivateData: func(local transport.Endpoint) []byte {
			r := request
			r.Initiator = target.InitiatorID(local)
			r.MultiChannel = slices.Contains(spared, r.Initiator) || shared != nil && shared(target, local)
			if target.Address.Native() {
				return r.Native()
			}
			return r.OverIP()
		},
	}, channel.Config{
		Sched: s.in.sched, Session: channelEvents{s}, LastTag: &s.in.lastTag, Trace: &s.trace.ring, Request: request, QueueSize: target.QueueSize,
	})
}

// loginFailed asks for less if that may help, and otherwise records the failure in words.
func (s *Session) loginFailed(err error) {
	if errors.Is(err, transport.ErrTimeout) {
		s.login.timeouts++
	}
	for errors.Is(err, transport.ErrMemlock) && s.in.unpin() {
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
	if reason == srp.RejectIUTooLarge {
		if next := slices.IndexFunc(iuSizes, func(n int) bool { return n < s.iuBytes() }); next >= 0 {
			s.login.step = next
			return
		}
	}
	s.attemptFailed(&refusal{reject, fmt.Sprintf("%s (initiator port %s, target port %s)",
		s.explain(reject.Reason, reason), s.target.InitiatorID(s.local), s.target.TargetID())})
}

// A refusal is a rejected login, in words.
type refusal struct {
	cause *transport.RejectError
	words string
}

func (r *refusal) Error() string { return r.words }
func (r *refusal) Unwrap() error { return r.cause }

func (s *Session) explain(cm transport.RejectReason, reason srp.RejectReason) string {
	refused := fmt.Sprintf("the target refused the login with reason %#x: ", uint32(reason))
	switch reason {
	case 0:
	case srp.RejectChannelLimit:
		var names []string
		for _, n := range s.target.ACLNames(s.local) {
			names = append(names, fmt.Sprintf("%s for %s", n.Name, n.Target))
		}
		return refused + "it has no ACL for this host, or no room for another channel; add the name " + strings.Join(names, "; or ")
	case srp.RejectNoResources:
		return refused + "its port is not enabled, or it is out of resources; enable the target port"
	case srp.RejectWrongTarget:
		return refused + "it has no port with this ID, or that port is offline; check id_ext and ioc_guid"
	case srp.RejectIUTooLarge:
		return refused + fmt.Sprintf("it will not take commands of even %d bytes; raise its limit, or lower max_it_iu_size", s.iuBytes())
	case srp.RejectFormat:
		return refused + "it does not support the standard data descriptors; check that it is an SRP disk target"
	case srp.RejectMultiChannel:
		return refused + "it allows one channel for each initiator port; give each path its own initiator_ext"
	default:
		return refused + "it gave no cause; see the target's log"
	}
	switch cm {
	case transport.RejectNoListener:
		if s.target.Address.Native() {
			return "nothing listens on that service ID; check service_id, and that the target is running"
		}
		return "nothing listens at " + s.target.Address.String() + "; check the port number, and that the target is running (LIO needs rdma_cm_port set)"
	case transport.RejectStale:
		return "the target still remembers an earlier connection; it forgets it after a few attempts"
	case transport.RejectRedirectCM, transport.RejectRedirectPort:
		return "the target redirects logins to another port, which cannot be followed from user space; log in to that port directly"
	}
	return fmt.Sprintf("the peer refused the connection with CM reason %d; check that it is an SRP target, and see its log", cm)
}

// AwaitLogin calls done once the session is up and has examined its LUNs, or with the reason why
// not. It sits out only stale connections and missing routes, for up to 30 s. The session itself
// keeps trying either way.
func (s *Session) AwaitLogin(done func(error)) {
	s.login.waiters = append(s.login.waiters, loginWaiter{s.in.now(), done})
	s.in.sched.Defer(s.reportLogin)
}

func (s *Session) reportLogin() {
	for len(s.login.waiters) > 0 {
		w := s.login.waiters[0]
		over, err := s.loginOutcome(s.in.now() - w.since)
		if !over {
			return
		}
		s.login.waiters = s.login.waiters[1:]
		s.in.sched.Defer(func() { w.done(err) })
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
	case s.scan.stage == scanDone:
		return waited >= spinUpLimit || !slices.ContainsFunc(s.paths, (*lunPath).starting), nil
	case s.failures > 0 && !passing:
		return true, s.err
	case waited < firstLoginLimit:
		return false, nil
	case s.Up() || s.err == nil:
		return true, fmt.Errorf("%w about its LUNs within %v", transport.ErrTimeout, firstLoginLimit)
	}
	return true, s.err
}
