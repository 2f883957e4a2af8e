package rootfs

import (
	"context"
	"errors"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/sysfs"
	"srpd/nbd"
)

const (
	byIP = "srpd.root=id_ext=1,ioc_guid=2,dest=192.0.2.1:5555"
	wwid = "36001405c0ffee0000000000000000001"
)

func configOf(t *testing.T, cmdline string) (Settings, *config.Config) {
	t.Helper()
	s, err := parseCmdline(cmdline)
	if err != nil {
		t.Fatal(err)
	}
	c, err := s.Config()
	if err != nil {
		t.Fatal(err)
	}
	return s, c
}

func TestParameterNamesPathsOrDiscovery(t *testing.T) {
	s, c := configOf(t, "quiet "+byIP+`,LUN=3 root=UUID=x "srpd.root=id_ext=1,ioc_guid=2,dgid=fe800000000000000200c0ffee000011,service_id=2,wwid=wwn-0x`+wwid[1:]+"\"\n")
	root := c.Targets[0]
	if len(root.Paths) != 2 || !slices.Equal(root.Options.LUNs, []initiator.LUN{3}) || root.Options.Hold != initiator.Forever || s.wwid != wwid {
		t.Errorf("got %+v from %+v", root, s)
	}
	for _, p := range root.Paths {
		if !hasRootsPortID(p) {
			t.Errorf("%s may have the ordinary daemon's port ID", config.FormatTarget(p))
		}
	}

	s, c = configOf(t, "srpd.root=ioc_guid=2")
	ours, allowed := c.Discovery.Rules.Match(initiator.Target{IOCGUID: 2})
	_, another := c.Discovery.Rules.Match(initiator.Target{IOCGUID: 3})
	if !c.Discovery.AutoLogin || !allowed || another || ours.InitiatorExt != root.Paths[0].InitiatorExt || c.Defaults.Hold != initiator.Forever {
		t.Errorf("got %+v", c)
	}
	if got := s.String(); got != "LUN 0 of a target on the subnet with ioc_guid=2" {
		t.Errorf("the console would say %q", got)
	}
}

func TestWrongParameterNamesTheCause(t *testing.T) {
	for cmdline, want := range map[string]string{
		"quiet":                             "has no srpd.root",
		"srpd.root=":                        "names no target",
		"srpd.root=lun=1":                   "names no target",
		"srpd.root":                         "names no target",
		"srpd.root=pkey=ffff":               "names no target",
		"srpd.root=ioc_guid=2,pky=1":        "pky",
		"srpd.root=dest=192.0.2.1:5555":     "id_ext",
		byIP + ",lun=one":                   "lun must be a number",
		byIP + ",wwid=root":                 "wwid must be",
		byIP + ",initiator_ext=1":           "initiator_ext of its own",
		byIP + ",lun=1 " + byIP + "5,lun=2": "lun has two values",
		byIP + " srpd.root=ioc_guid=2":      "or none",
	} {
		if _, err := parseCmdline(cmdline); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", cmdline, err, want)
		}
	}
}

func TestEachDiskHasOneServer(t *testing.T) {
	root := initiator.Identity{ID: wwid + "-aa", WWID: wwid, Fingerprint: "aa"}
	otherHead := initiator.Identity{ID: wwid + "-bb", WWID: wwid, Fingerprint: "bb"}
	data := initiator.Identity{ID: "3600-cc", WWID: "3600", Fingerprint: "cc"}
	served := []nbd.Device{{Index: 1000, Backend: export.RootPrefix + string(root.ID)}}
	for name, c := range map[string]struct {
		reason   string
		withheld bool
	}{
		"the pinned disk":              {Settings{wwid: wwid}.refusal(root, nil), false},
		"another in its place":         {Settings{wwid: wwid}.refusal(data, nil), true},
		"one with no name":             {Settings{}.refusal(initiator.Identity{ID: "anonymous"}, nil), true},
		"the root, after a kill":       {Settings{}.refusal(root, served), false},
		"one of two that came at once": {Settings{}.refusal(data, append(served, nbd.Device{Backend: export.RootPrefix + string(data.ID)})), false},
		"a second root":                {Settings{}.refusal(data, served), true},
		"the root, to the daemon":      {Neighbour{served}.Withhold(root), true},
		"its other head, likewise":     {Neighbour{served}.Withhold(otherHead), true},
		"another disk, to the daemon":  {Neighbour{served}.Withhold(data), false},
	} {
		if (c.reason != "") != c.withheld {
			t.Errorf("%s: the reason is %q", name, c.reason)
		}
	}
}

type fixedStatus struct {
	control.Service
	status control.Status
	err    error
}

func (f fixedStatus) Status(context.Context) (control.Status, error) { return f.status, f.err }

func TestRootIsShownEvenWithNoInstance(t *testing.T) {
	b := beside{fixedStatus{}, []nbd.Device{{Index: 1000, Backend: export.RootPrefix + "id"}}, fixedStatus{err: errors.New("refused")}}
	s, err := b.Status(t.Context())
	if err != nil || len(s.Devices) != 1 || s.Devices[0].Path != "/dev/nbd1000" || s.Devices[0].State != control.DeviceHolding {
		t.Errorf("got %+v, %v", s.Devices, err)
	}
}

func TestOrdinaryDaemonRefusesTheRootsPortID(t *testing.T) {
	s, c := configOf(t, byIP)
	n := Neighbour{[]nbd.Device{{}}}
	_, byConfig := n.Check(s.Config)()
	_, byLogin := n.Beside(nil).Login(t.Context(), control.LoginRequest{Target: config.FormatTarget(c.Targets[0].Paths[0])})
	if !errors.Is(byConfig, errRootsPortID) || !errors.Is(byLogin, errRootsPortID) {
		t.Errorf("a config gives %v, and a login %v", byConfig, byLogin)
	}
}

func TestSwapIsSparedOnlyOnAKnownOtherDisk(t *testing.T) {
	root, other := unix.Mkdev(43, 1), unix.Mkdev(8, 1)
	for name, c := range map[string]struct {
		area    unix.Stat_t
		refused bool
	}{
		"a file on the root":     {unix.Stat_t{Dev: root}, true},
		"its partition":          {unix.Stat_t{Mode: unix.S_IFBLK, Dev: other, Rdev: root}, true},
		"a file on Btrfs":        {unix.Stat_t{Dev: unix.Mkdev(0, 30)}, true},
		"a loop device":          {unix.Stat_t{Mode: unix.S_IFBLK, Rdev: unix.Mkdev(loopMajor, 0)}, true},
		"a file on another disk": {unix.Stat_t{Dev: other}, false},
		"its partition, too":     {unix.Stat_t{Mode: unix.S_IFBLK, Dev: unix.Mkdev(0, 5), Rdev: other}, false},
	} {
		if mayBeOn(map[sysfs.Number]bool{sysfs.Number(root): true}, &c.area) != c.refused {
			t.Errorf("%s: want refused = %v", name, c.refused)
		}
	}
}

func TestSupervisorKillsADaemonThatFallsSilent(t *testing.T) {
	said := make(chan string, 4)
	hung := exec.Command("sh", "-c", "echo '<6>up' >&2; echo '<4>lost a path' >&2; exec sleep 600")
	err := run(hung, t.TempDir(), time.Second, func(p priority, line string) { said <- string(p) + line })
	if err == nil || !strings.Contains(err.Error(), "killed") {
		t.Fatalf("it ended with %v", err)
	}
	got := []string{<-said, <-said, <-said}
	slices.Sort(got)
	if want := []string{"<3>lost a path", "<3>the root instance hangs; killing it", "<6>up"}; !slices.Equal(got, want) {
		t.Errorf("the log has %q", got)
	}
}
