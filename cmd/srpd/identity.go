package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/transport"
	"srpd/transport/ports"
)

// A portIdentity is how targets see the logins from one local port.
type portIdentity struct {
	Port      string   `json:"port"`
	LinkLayer string   `json:"link_layer"`
	State     string   `json:"state"`
	GID       string   `json:"gid"`
	PortGUID  string   `json:"port_guid"`
	NodeGUID  string   `json:"node_guid"`
	Addresses []string `json:"addresses"`
	Target    string   `json:"target,omitempty"`
	// InitiatorID is empty if it depends on a target, and none was named.
	InitiatorID string     `json:"initiator_id,omitempty"`
	ACLNames    []aclEntry `json:"acl_names"`
}

type aclEntry struct {
	Target string `json:"target"`
	Name   string `json:"name"`
}

// A namedRoute is a path to a target, with the local port it uses if that is known.
type namedRoute struct{ spec, port string }

func newIdentityCommand(g *globals) *cobra.Command {
	var quiet bool
	cmd := &cobra.Command{
		Use:   "identity [TARGET]",
		Short: "Print the names to put in a target's access list",
		Long: `Print the names under which LIO, SCST and illumos see this host, for each local port.
Some depend on the target: give it as for "srpd login" to see them in full.
It needs no daemon, except to look up a name.`,
		Example: `  srpd identity
  srpd identity array1
  srpd identity -q --port rxe0:1`,
		ValidArgsFunction: completeFromStatus(g, loginNames, pathNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			identities, err := identitiesFromCommandLine(cmd, g, args)
			if err != nil {
				return err
			}
			if quiet && slices.ContainsFunc(identities, func(id portIdentity) bool { return id.InitiatorID == "" }) {
				return invalidInput(errors.New("on InfiniBand the initiator port ID depends on the target: name one"))
			}
			return showResult(cmd, g, identities, func(p *page) { renderIdentities(p, identities, quiet) })
		},
	}
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only the initiator port IDs, as LIO wants them")
	addTargetFlags(cmd.Flags())
	return cmd
}

func identitiesFromCommandLine(cmd *cobra.Command, g *globals, args []string) ([]portIdentity, error) {
	// Here --port picks among the results, so that it also works alone and for a login by IP.
	flag := cmd.Flags().Lookup("port")
	onePort, port := flag.Changed, strings.Replace(flag.Value.String(), "/", ":", 1)
	flag.Changed = false
	target, err := targetFromCommandLine(cmd, args)
	if err == nil && target == "" && len(args) > 0 {
		err = errors.New("the target is an empty string")
	}
	if err != nil {
		return nil, invalidInput(err)
	}
	identities, err := findIdentities(cmd.Context(), g, target)
	if err != nil || !onePort {
		return identities, err
	}
	if identities = slices.DeleteFunc(identities, func(id portIdentity) bool { return id.Port != port }); len(identities) == 0 {
		return nil, &control.Error{Code: control.CodeNotFound, Message: fmt.Sprintf(`no local port %.80q fits; "srpd identity" lists them all`, port)}
	}
	return identities, nil
}

func findIdentities(ctx context.Context, g *globals, target string) ([]portIdentity, error) {
	local := g.sysfs.List()
	if len(local) == 0 {
		return nil, fmt.Errorf(`%w on this host; "srpd doctor" says what to do`, transport.ErrNoDevice)
	}
	var identities []portIdentity
	if target == "" {
		for _, port := range local {
			identities = append(identities, generalIdentity(g.sysfs, port))
		}
		return identities, nil
	}
	routes, err := routesOf(ctx, g, target)
	if err != nil {
		return nil, err
	}
	for _, route := range routes {
		t, _, err := config.ParseTarget(route.spec)
		if err != nil {
			return nil, err
		}
		for _, port := range local {
			if id := identityFor(g.sysfs, port, t); mayUsePort(t.Address, route.port, port, id.Addresses) {
				identities = append(identities, id)
			}
		}
	}
	if len(identities) == 0 {
		return nil, errors.New(`no local port fits this target: check its port= or src=; dgid= needs an InfiniBand port`)
	}
	return identities, nil
}

func mayUsePort(a transport.Address, known string, port ports.Port, addresses []string) bool {
	switch {
	case known != "":
		return known == port.Port.String()
	case a.Native():
		return port.InfiniBand && (a.AnyPort() || a.From(port.Endpoint))
	case a.Src.IsValid() && !port.InfiniBand:
		return slices.Contains(addresses, a.Src.Addr().WithZone("").String())
	}
	return true
}

func routesOf(ctx context.Context, g *globals, target string) ([]namedRoute, error) {
	if isTargetString(target) {
		return []namedRoute{{spec: target}}, nil
	}
	status, err := g.status(ctx)
	if err != nil {
		return nil, err
	}
	var routes []namedRoute
	for _, t := range status.Targets {
		for _, p := range t.Paths {
			if t.Name == target || p.Name == target {
				routes = append(routes, namedRoute{p.Spec, p.Port})
			}
		}
	}
	if len(routes) > 0 {
		return routes, nil
	}
	for _, d := range status.Discovered {
		if d.Name == target {
			routes = append(routes, namedRoute{d.Spec, d.Port})
		}
	}
	if len(routes) == 0 {
		return nil, &control.Error{Code: control.CodeNotFound, Message: fmt.Sprintf(`no target or path is named %.80q; see "srpd list"`, target)}
	}
	return routes, nil
}

func identityFor(sysfs ports.Sysfs, port ports.Port, t initiator.Target) portIdentity {
	id := portIdentity{
		Port: port.Port.String(), LinkLayer: "InfiniBand", State: port.State,
		GID: port.GID.Colons(), PortGUID: port.GID.GUID().Colons(), NodeGUID: port.NodeGUID.Colons(),
		Addresses: []string{}, Target: t.Address.String(), InitiatorID: t.InitiatorID(port.Endpoint).String(),
	}
	if !port.InfiniBand {
		id.LinkLayer, id.Addresses = "Ethernet", sourceAddresses(sysfs, port.Port)
	}
	for _, name := range t.ACLNames(port.Endpoint) {
		id.ACLNames = append(id.ACLNames, aclEntry(name))
	}
	return id
}

// generalIdentity works out the names for a stand-in target, and puts words in place of the parts
// that came from it.
func generalIdentity(sysfs ports.Sysfs, port ports.Port) portIdentity {
	var example initiator.Target
	if !port.InfiniBand {
		example.Address.Dest = netip.MustParseAddrPort("192.0.2.1:1")
	}
	id := identityFor(sysfs, port, example)
	id.Target = ""
	words := strings.NewReplacer("192.0.2.1", "<the target's own IP address>")
	if port.InfiniBand {
		words = strings.NewReplacer("0x"+example.InitiatorExt.String(), "0x<the target's port GUID>")
		id.InitiatorID = ""
	}
	for i := range id.ACLNames {
		id.ACLNames[i].Name = words.Replace(id.ACLNames[i].Name)
	}
	return id
}

// sourceAddresses reads an Ethernet port's GID table, which holds its interface's IP addresses.
func sourceAddresses(sysfs ports.Sysfs, port transport.PortName) []string {
	dir := filepath.Join(string(sysfs), "class/infiniband", port.Device, "ports", strconv.Itoa(port.Number), "gids")
	addresses := []string{}
	for i := 0; ; i++ {
		entry, err := os.ReadFile(filepath.Join(dir, strconv.Itoa(i)))
		if err != nil {
			return addresses
		}
		addr, err := netip.ParseAddr(strings.TrimSpace(string(entry)))
		if s := addr.Unmap().String(); err == nil && !addr.IsUnspecified() && !slices.Contains(addresses, s) {
			addresses = append(addresses, s)
		}
	}
}

func renderIdentities(p *page, identities []portIdentity, quiet bool) {
	printed := map[string]bool{}
	for _, id := range identities {
		if quiet {
			if !printed[id.InitiatorID] {
				p.linef("0x%s", id.InitiatorID)
			}
			printed[id.InitiatorID] = true
			continue
		}
		p.gap()
		p.linef("%s (%s, %s) to %s", id.Port, id.LinkLayer, id.State, cmp.Or(id.Target, "any target"))
		for _, field := range [][2]string{
			{"GID", id.GID}, {"Port GUID", id.PortGUID}, {"Node GUID", id.NodeGUID},
			{"Source addresses", strings.Join(id.Addresses, ", ")}, {"Initiator port ID", id.InitiatorID},
		} {
			if field[1] != "" {
				p.linef("  %-32s  %s", field[0], field[1])
			}
		}
		p.linef("  Name in the access list of")
		for _, entry := range id.ACLNames {
			p.linef("    %-30s  %s", entry.Target, entry.Name)
		}
	}
}
