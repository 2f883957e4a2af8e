//go:build lab

package lab

import (
	"os"
	"testing"
)

func TestExplicitALUAAtAColdStartAndAFailover(t *testing.T) {
	l := Start(t, LocalPair)
	const groups = "/sys/kernel/config/target/core/*/lun0/alua"
	l.Target("target lun 0 16M; target alua 0 0 2; target alua 1 0 2")
	l.Sh("echo 2 | tee " + groups + "/port?/alua_access_type")
	device, data := l.Login(Spec)[0], Stamp(Buffer(Block), 0, 1)
	front := l.Open(device, os.O_RDWR)
	defer front.Close()
	l.write(front, data, 0)

	l.Login(Spec1)
	l.wantExit(0, "srpd list", "standby")
	l.Target("target off 0")
	l.expect(front, data, 0)
	l.Target("target on 0")
	if state := l.Sh("cat " + groups + "/port1/alua_access_state"); state != "0" {
		t.Errorf("the second port's group is in state %s", state)
	}
}
