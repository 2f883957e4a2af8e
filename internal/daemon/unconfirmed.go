package daemon

// A LUN that has another's name, with nothing to vouch for it, waits for the operator. "srpd accept"
// joins it to the other, and "srpd attach PATH:LUN" makes it a disk of its own.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
)

// resolveLUN takes a path's name and a LUN's number, as in "array1/2:3".
func (v view) resolveLUN(name string) (pathLUN, bool) {
	i := strings.LastIndexByte(name, ':')
	number, err := strconv.ParseUint(name[i+1:], 10, 64)
	if i < 0 || err != nil {
		return pathLUN{}, false
	}
	p := v.findPath(func(p *path) bool { return p.name == name[:i] })
	return pathLUN{p, initiator.LUN(number)}, p != nil
}

// unconfirmedReason gives both commands that settle it.
func (v view) unconfirmedReason(p *path, lun engine.LUNStatus) string {
	attach := fmt.Sprintf("'srpd attach %s:%v'", p.name, lun.LUN)
	if len(lun.Namesakes) == 0 {
		return "it had the name of a disk that has gone; to give it a device, run " + attach
	}
	var accepts []string
	for _, id := range lun.Namesakes {
		name := string(id)
		if e := v.devices[id].export; e != nil && strings.HasPrefix(e.Path(), "/dev/") {
			name = e.Path()
		}
		accepts = append(accepts, fmt.Sprintf("'srpd accept %s %s:%v'", name, p.name, lun.LUN))
	}
	return fmt.Sprintf("it has the name of another disk; if it is that disk, run %s; if it is a copy, %s", strings.Join(accepts, " or "), attach)
}

// Accept implements control.Service.
func (d *Daemon) Accept(ctx context.Context, req control.AcceptRequest) (control.DeviceResult, error) {
	id, err := d.model.onDevice(ctx, req.Device, func(id initiator.DiskID) error { return d.model.accept(id, req) })
	if errors.Is(err, initiator.ErrNothingToAccept) {
		return d.model.deviceResult(id, err.Error()), nil
	} else if err != nil {
		return control.DeviceResult{}, err
	}
	d.model.awaitDisk(ctx, id, settleTimeout, func(st engine.DiskStatus) bool {
		return !slices.ContainsFunc(st.Paths, func(lun engine.LUNStatus) bool { return lun.State == initiator.PathChecking })
	})
	result := d.model.deviceResult(id, errorText(d.reconciler.awaitSaved(ctx)))
	result.Modified = true
	return result, nil
}

func (m *model) accept(id initiator.DiskID, req control.AcceptRequest) error {
	var session engine.SessionID
	at, named := m.view().resolveLUN(req.LUN)
	if named {
		session = at.session
	} else if req.LUN != "" {
		return notFound("%.200q is not a LUN on a path; write it as 'srpd list' does, such as array1/2:0", req.LUN)
	}
	err := m.engine.Accept(id, session, at.lun)
	switch {
	case errors.Is(err, initiator.ErrSeveralWait):
		return invalid("%s: %v; add PATH:LUN, as 'srpd list' shows", req.Device, err)
	case errors.Is(err, initiator.ErrNothingToAccept) && named && !slices.Contains(m.view().lunsOf(id), at):
		return invalid("%s is not an unconfirmed LUN with the name of %s; see 'srpd list'", req.LUN, req.Device)
	}
	return err
}

// separate gives the disk of a LUN, which it makes if the LUN is unconfirmed. The caller is inside the gate.
func (m *model) separate(at pathLUN) (_ initiator.DiskID, made bool, _ error) {
	for _, lun := range m.engine.SessionStatus(at.session).Paths {
		if lun.LUN == at.lun && lun.Disk != "" && lun.State != initiator.PathRefused {
			return lun.Disk, false, nil
		}
	}
	id, err := m.engine.Separate(at.session, at.lun)
	if err != nil {
		return "", false, invalid("LUN %v on %s: %v; see 'srpd list'", at.lun, at.name, err)
	}
	return id, true, nil
}
