package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"srpd/initiator"
	"srpd/internal/control"
)

func newReservationCommand(g *globals) *cobra.Command {
	action := func(action control.ReservationAction, short, long, flags string) *cobra.Command {
		return newReservationAction(g, action, &cobra.Command{
			Use: string(action) + " DEVICE", Short: short, Long: long,
			Example: fmt.Sprintf("  srpd reservation %s /dev/nbd1000%s", action, flags),
		})
	}
	return newGroupCommand("reservation", "Read and change a LUN's persistent reservations, over all its paths",
		action(control.ActionShow, "Show the registered keys and the reservation", "", ""),
		action(control.ActionRegister, "Register this host's key",
			`Register this host's key by every path. srpd remembers it, and registers each path that
comes later. This is also how a preempted device is let back in, once nothing has it open.`, " --key 0xa1"),
		action(control.ActionUnregister, "Remove this host's key",
			`Remove this host's key by every path that is up. That ends a reservation which this host
alone holds. The device then behaves as one that never had a key.`, ""),
		action(control.ActionReserve, "Take the reservation, if nobody has it", "", " --type write-exclusive-registrants-only"),
		action(control.ActionRelease, "Give this host's reservation up", "", ""),
		action(control.ActionPreempt, "Fence another host",
			`Remove another host's key, take the reservation if that host or nobody had it, and reset
the LUN. It succeeds only when no write of that host can land any more. A key that is not
registered is no error, so check it with "srpd reservation show".`, " --victim 0xb2"),
		action(control.ActionClear, "Remove the reservation and the keys of all hosts",
			"Remove the reservation and the keys of all hosts. Every other srpd that had a key is then preempted.", ""),
	)
}

func newReservationAction(g *globals, action control.ReservationAction, cmd *cobra.Command) *cobra.Command {
	req, flags := control.ReservationRequest{Action: action}, cmd.Flags()
	if action != control.ActionShow {
		flags.StringVar(&req.Key, "key", "", "this host's `KEY`, in hexadecimal (default: the one that the device has)")
	}
	if action == control.ActionReserve || action == control.ActionPreempt {
		flags.StringVar(&req.Type, "type", initiator.WriteExclusiveRegistrantsOnly.String(), "the reservation's `TYPE`, by name or number")
	}
	if action == control.ActionPreempt {
		flags.StringVar(&req.Victim, "victim", "", "the other host's `KEY`")
		_ = cmd.MarkFlagRequired("victim")
	}
	cmd.Args, cmd.ValidArgsFunction = takesArgs(1, 1, "one device"), completeFromStatus(g, deviceNames)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// An empty value is a mistake too, such as a shell variable that is not set.
		if err := errors.Join(checkFlag(cmd, "key", initiator.ParseKey), checkFlag(cmd, "victim", initiator.ParseKey),
			checkFlag(cmd, "type", initiator.ParseReservationType)); err != nil {
			return invalidInput(err)
		}
		req.Device = followDeviceLink(args[0])
		stop := showWaiting(cmd, "Waiting for the target")
		result, err := g.client().Reservation(cmd.Context(), req)
		if stop(); err != nil {
			return err
		}
		showNotes(cmd, result.Notes...)
		return showResult(cmd, g, result, func(p *page) { renderReservation(p, result.Reservation) })
	}
	return cmd
}

func checkFlag[Value any](cmd *cobra.Command, name string, parse func(string) (Value, error)) error {
	if f := cmd.Flags().Lookup(name); f != nil && f.Changed {
		if _, err := parse(f.Value.String()); err != nil {
			return fmt.Errorf("--%s: %w", name, err)
		}
	}
	return nil
}

func renderReservation(p *page, r control.Reservation) {
	p.linef("%s", describeReservation(r))
	var rows []pageRow
	for _, key := range slices.Compact(slices.Sorted(slices.Values(r.Keys))) {
		ports, host := len(r.Keys)-len(slices.DeleteFunc(slices.Clone(r.Keys), func(k string) bool { return k == key })), "another"
		if key == r.Key {
			host = "this"
		}
		rows = append(rows, pageRow{cells: []string{key, fmt.Sprint(ports), host}})
	}
	if len(rows) > 0 {
		p.gap()
		p.table([]string{"KEY", "PORTS", "HOST"}, rows)
	}
}

func describeReservation(r control.Reservation) string {
	s := "not reserved"
	if r.Type != "" {
		s = fmt.Sprintf("reserved by %s as %s", r.HeldBy(), r.Type)
	}
	if r.KeptOut {
		s += ", which keeps this host from writing"
	}
	if r.Key == "" {
		return s + "; this host has no key"
	}
	return fmt.Sprintf("%s; this host's key %s is %s", s, r.Key, r.State)
}
