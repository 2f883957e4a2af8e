package config

import (
	"net/netip"
	"strings"
	"testing"
	"unicode"

	"srpd/initiator"
	"srpd/transport"
)

const (
	specIDs    = "id_ext=0200c0ffee000010,ioc_guid=0200c0ffee000010"
	specByIP   = specIDs + ",dest=192.0.2.1:5555"
	specNative = specIDs + ",dgid=fe800000000000000200c0ffee000011,pkey=ffff,service_id=0000000000000066"
	specExt    = ",initiator_ext=0200c0ffee000011"
)

var targetSpellings = []struct{ name, in, want, note string }{
	{"ibsrpdm", specNative, specNative + specExt, ""},
	{"reversed extension", "initiator_ext=reversed," + specNative, specNative + ",initiator_ext=110000eeffc00002", ""},
	{"the kernel's extension", specNative + ",initiator_ext=0", specNative + ",initiator_ext=0000000000000000", ""},
	{"old class", specNative + ",io_class=ff00,max_it_iu_size=4148", specNative + specExt + ",io_class=ff00,max_it_iu_size=4148", ""},
	{"SCST login_info", "t" + specNative, specNative + specExt, ""},
	{"default partition", specIDs + ",dgid=fe80::200:c0ff:ee00:11,service_id=66", specNative + specExt, ""},
	{"local port", specNative + ",port=mlx5_0/2", specNative + ",port=mlx5_0:2" + specExt, ""},
	{"mailing list", specByIP + ",target_can_queue=1,queue_size=32,max_sect=131072", specByIP + ",queue_size=1,max_sect=131072", ""},
	{"blktests", "," + specIDs + ",src=[fe80::2%2],dest=[fe80::1%2]:5555," + specIDs + ",", specIDs + ",dest=[fe80::1%2]:5555,src=[fe80::2%2]", ""},
	{"source port", specByIP + ",src=192.0.2.2:50", specByIP + ",src=192.0.2.2:50", ""},
	{"mapped address", specIDs + ",dest=[::ffff:192.0.2.1]:5555,src=192.0.2.2", specByIP + ",src=192.0.2.2", ""},
	{"wrapped", "id_ext=0200c0ff\\\r\n    ee000010,\\\n ioc_guid=0200c0ffee000010,\ndest=192.0.2.1:5555\n", specByIP, ""},
	{"pasted", "\ufeff “ID_EXT = 0x0200C0FFEE000010,\u00a0ioc_guid=0200:c0ff:ee00:0010 dest=192.0.2.1:5555”", specByIP, ""},
	{"limits", specByIP + ",tl_retry_count=2,max_cmd_per_lun=031", specByIP + ",max_cmd_per_lun=31,tl_retry_count=2", ""},
	{"repeated limit", specByIP + ",queue_size=8,queue_size=0x10", specByIP + ",queue_size=16", `queue_size is given twice: "8" is ignored`},
	{"tiny transfers", specByIP + ",max_sect=1", specByIP + ",max_sect=8", "max_sect is raised"},
	{"channels", specByIP + ",ch_count=4,comp_vector=1", specByIP + ",ch_count=4", "comp_vector is ignored"},
	{"vector", specByIP + ",comp_vector=0", specByIP, "comp_vector is ignored"},
	{"entries", specByIP + ",cmd_sg_entries=255", specByIP, "cmd_sg_entries is ignored"},
	{"table", specByIP + ",sg_tablesize=2048", specByIP, "sg_tablesize is ignored"},
	{"external table", specByIP + ",allow_ext_sg=1", specByIP, "allow_ext_sg is ignored"},
	{"partition with dest", specByIP + ",pkey=ffff", specByIP, "pkey is ignored"},
	{"src without dest", specNative + ",src=192.0.2.2", specNative + specExt, "src is ignored"},
}

func TestTargetSpellings(t *testing.T) {
	for _, c := range targetSpellings {
		t.Run(c.name, func(t *testing.T) {
			target, notes, err := ParseTarget(c.in)
			if err != nil {
				t.Fatal(err)
			}
			if got := FormatTarget(target); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
			if got := strings.Join(notes, "\n"); !strings.HasPrefix(got, c.note) || (got == "") != (c.note == "") {
				t.Errorf("notes are %q, want %q", got, c.note)
			}
		})
	}
}

func TestTargetFields(t *testing.T) {
	for in, want := range map[string]initiator.Target{
		"id_ext=1,ioc_guid=2,dgid=fe80::3,pkey=8001,service_id=4,port=mlx4_0:2,io_class=ff00": {
			IDExt: 1, IOCGUID: 2, InitiatorExt: 3, OldIOClass: true,
			Address: transport.Address{
				DGID: transport.NewGID(0xfe80<<48, 3), PKey: 0x8001, ServiceID: 4,
				Port: transport.PortName{Device: "mlx4_0", Number: 2},
			},
		},
		"id_ext=1,ioc_guid=2,dest=192.0.2.1:9,max_it_iu_size=276,queue_size=5,max_cmd_per_lun=4,max_sect=16,tl_retry_count=3": {
			IDExt: 1, IOCGUID: 2, MaxIUBytes: 276, QueueSize: 5, MaxPerLUN: 4, MaxTransferBytes: 8192,
			Address: transport.Address{Dest: netip.MustParseAddrPort("192.0.2.1:9"), RetryCount: 3},
		},
	} {
		if got, _, err := ParseTarget(in); got != want || err != nil {
			t.Errorf("%s\ngot  %+v, %v\nwant %+v", in, got, err, want)
		}
	}
}

func TestTargetErrorsNameTheField(t *testing.T) {
	for in, want := range map[string]string{
		" , ":                         "is empty",
		"array1":                      `"array1" is not KEY=VALUE`,
		"ioc_guid=1,dest=192.0.2.1:1": "id_ext is missing",
		"id_ext=1,dest=192.0.2.1:1":   "ioc_guid is missing",
		specIDs + ",pkey=ffff,service_id=0200c0ffee000010":                    "dest or dgid is missing", // LIO's log line.
		specIDs + ",dgid=fe80::1":                                             "service_id is missing",
		specIDs + ",dgid=::,service_id=1":                                     "dgid: the GID is all zeroes",
		specIDs + ",dest=192.0.2.1":                                           "as in 192.0.2.1:5555",
		specIDs + ",dest=2001:db8::1:5555":                                    "has no port",
		specIDs + ",dest=array:5555":                                          "host names are not looked up",
		specIDs + ",dest=192.0.2.1:65536":                                     "dest: ",
		specIDs + ",dest=0.0.0.0:1":                                           "not the address of one host",
		specIDs + ",dest=[fe80::1]:1":                                         "needs its interface",
		specByIP + ",src=2001:db8::1":                                         "both be IPv4",
		specByIP + ",iocguid=1":                                               "nearest valid key is ioc_guid",
		specByIP + ",max_sectors=1":                                           "nearest valid key is max_sect",
		specByIP + ",port=5555":                                               "goes in dest=",
		specByIP + ",queue_size=0":                                            "queue_size: ",
		specByIP + ",queue_size=99999999999":                                  "from 1 to",
		specByIP + ",tl_retry_count=8":                                        "from 2 to 7",
		specByIP + ",max_it_iu_size=16":                                       "at least 64",
		specByIP + ",io_class=1":                                              "neither 0100 nor ff00",
		specByIP + ",ch_count=many":                                           "ch_count: ",
		specByIP + ",initiator_ext=0x1100:00ee:ffc0:0002:0200:c0ff:ee00:0021": "give one half",
		specNative + ",pkey=8000":                                             "not a partition key",
		specNative + ",port=../x:1":                                           "port: ",
		specByIP + "\n" + specIDs + ",dest=192.0.2.2:5555":                    "one path at a time",
		specByIP + strings.Repeat(",", 4096):                                  "longer than 4096 bytes",
	} {
		if _, _, err := ParseTarget(in); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.120q: got %v, want %q", in, err, want)
		}
	}
}

func FuzzParseTarget(f *testing.F) {
	for _, c := range targetSpellings {
		f.Add(c.in)
	}
	f.Fuzz(func(t *testing.T, in string) {
		target, notes, err := ParseTarget(in)
		if err != nil {
			notes = append(notes, err.Error())
		}
		for _, message := range notes {
			if strings.ContainsFunc(message, unicode.IsControl) {
				t.Fatalf("control character in %q", message)
			}
		}
		if err != nil {
			return
		}
		spec := FormatTarget(target)
		if again, notes, err := ParseTarget(spec); again != target || len(notes) > 0 || err != nil {
			t.Fatalf("%s reads back as %+v, %q, %v; want %+v", spec, again, notes, err, target)
		}
	})
}

func TestSamePath(t *testing.T) {
	const native = "id_ext=0000000000000001,ioc_guid=0000000000000001,dgid=fe800000000000000000000000000002,service_id=0000000000000001"
	for _, c := range []struct {
		a, b string
		want bool
	}{
		{"", ",queue_size=4,tl_retry_count=3", true},
		{"", ",pkey=8001", true},
		{"", ",port=hca:1", true},
		{",port=hca:2", ",port=hca:1", false},
		{"", ",initiator_ext=0000000000000007", false},
		{"", ",service_id=0000000000000002", false},
	} {
		a, _, errA := ParseTarget(native + c.a)
		b, _, errB := ParseTarget(native + c.b)
		if errA != nil || errB != nil || SamePath(a, b) != c.want || SamePath(b, a) != c.want {
			t.Errorf("%q and %q: want %v (%v, %v)", c.a, c.b, c.want, errA, errB)
		}
	}
}

func TestLocalPortByGUID(t *testing.T) {
	const base = "id_ext=1,ioc_guid=1,dgid=fe80::21,service_id=1,port="
	parse := func(port string) initiator.Target {
		target, _, err := ParseTarget(base + port)
		if again, _, _ := ParseTarget(FormatTarget(target)); err != nil || again != target {
			t.Fatalf("%s: %v, and it reads back as %+v", port, err, again)
		}
		return target
	}
	known := parse("mlx5_0:1@0200c0ffee000011")
	for port, same := range map[string]bool{
		"mlx5_0:1": true, "0200:C0FF:EE00:0011": true, "ibp1s0/1@0x0200c0ffee000011": true,
		"mlx5_0:2": false, "0200c0ffee000012": false, "mlx5_0:1@0200c0ffee000012": false,
	} {
		if SamePath(known, parse(port)) != same {
			t.Errorf("%s: the same path is %v", port, !same)
		}
	}
	for _, port := range []string{"5555", "mlx5_0:1@", "mlx5_0:1@x", "@0200c0ffee000011", "0000000000000000"} {
		if _, _, err := ParseTarget(base + port); err == nil || !strings.Contains(err.Error(), "port") {
			t.Errorf("%s: got %v", port, err)
		}
	}
}
