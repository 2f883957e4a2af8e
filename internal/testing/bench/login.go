package main

import (
	"errors"
	"fmt"
	"strings"
)

// logIn gives a contender for the target's first LUN. In the lab LUN 1 is the same file, and is one too,
// as a ublk device.
func logIn(o options) (d *srpd, all []contender, err error) {
	const name = "bench"
	config := o.defaults()
	if o.inLab {
		config += fmt.Sprintf("[[lun]]\ntarget = %q\nnumber = 1\nexport = 'ublk'\n", name)
	}
	started, err := startSrpd(o.dir, config)
	if err != nil {
		return nil, nil, err
	}
	d = &started
	devices, err := d.run("login", "-q", "--name", name, fmt.Sprint("--read-only=", !o.write), o.spec)
	if err == nil && len(devices) == 0 {
		err = errors.New("the target has no LUN")
	}
	if err != nil {
		d.stop()
		return nil, nil, err
	}
	if !o.inLab {
		devices = devices[:1]
	}
	for _, device := range devices {
		who := "srpd"
		if strings.Contains(device, "ublk") {
			who = "srpd with ublk"
		}
		all = append(all, throughFio(who, device, &d.server))
	}
	return d, all, nil
}

func (o options) defaults() string {
	config := fmt.Sprintf("[defaults]\nexport = %q\n", o.export)
	if o.sharing != "" {
		config += fmt.Sprintf("sharing = %q\n", o.sharing)
	}
	return config
}

func (d *srpd) logOutAndStop(spec string) {
	_, _ = d.run("logout", "--force", spec)
	d.stop()
}

// inTheLab sets up the target that logIn expects there.
func inTheLab(o options) (_ options, err error) {
	if o.spec, err = labTarget(o); err == nil {
		_, err = shell(fmt.Sprintf("modprobe ublk_drv; FILE=/dev/shm/lun0 target lun 1 %d", spanBytes))
	}
	o.write, o.inLab = true, true
	return o, err
}
