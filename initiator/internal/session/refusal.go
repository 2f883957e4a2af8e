package session

import (
	"fmt"
	"strings"

	"srpd/initiator/internal/srp"
	"srpd/transport"
)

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
		return refused + fmt.Sprintf("it will not take commands of %d bytes; raise its limit, or lower max_it_iu_size", s.iuBytes())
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
