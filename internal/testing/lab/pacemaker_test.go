//go:build lab

package lab

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

// setUpNode takes the node's name and its target string. Each node has a target port to itself, and so is a
// registrant of its own.
const setUpNode = `hostname $1; cp --remove-destination "$(command -v srpd)" /usr/bin/srpd; ln -sf /usr/bin/srpd /usr/sbin/fence_srpd
	ln -sf "$(srpd login -q --sharing shared "$2")" /dev/shared
	grep -q ^hacluster /etc/passwd || { echo hacluster:x:189:189::/:/bin/false >>/etc/passwd; echo haclient:x:189: >>/etc/group; }
	install -d -o 189 -g 189 /var/lib/pacemaker/{cib,pengine,cores,blackbox} /var/log/pacemaker
	mkdir -p /var/lib/corosync /run/resource-agents /srv/data
	cat >/etc/corosync/corosync.conf <<-END
	totem {
	version: 2
	cluster_name: pair
	token: 30000
	}
	system {
	sched_rr: no
	}
	quorum {
	provider: corosync_votequorum
	two_node: 1
	}
	nodelist {
	$(printf 'node {\nname: node%d\nnodeid: %d\nring0_addr: 203.0.113.%d\n}\n' 1 1 1 2 2 2)
	}
	END`

// clusterConfig is what the pcs commands of docs/clusters.md give, with patience for emulated processors.
const clusterConfig = `<cib validate-with="pacemaker-3.9" epoch="1" num_updates="0" admin_epoch="0"><configuration>
<crm_config><cluster_property_set id="options"><nvpair id="dead" name="dc-deadtime" value="5s"/></cluster_property_set></crm_config>
<nodes><node id="1" uname="node1"/><node id="2" uname="node2"/></nodes>
<resources>
  <primitive id="disk-fence" class="stonith" type="fence_srpd">
    <instance_attributes id="f">
      <nvpair id="f1" name="devices" value="/dev/shared"/><nvpair id="f2" name="pcmk_host_map" value="node1:0xa1;node2:0xb2"/>
      <nvpair id="f3" name="pcmk_reboot_action" value="off"/><nvpair id="f4" name="pcmk_off_timeout" value="90s"/>
      <nvpair id="f5" name="pcmk_delay_max" value="5s"/>
    </instance_attributes>
    <meta_attributes id="fm"><nvpair id="fm1" name="provides" value="unfencing"/></meta_attributes>
  </primitive>
  <primitive id="data" class="ocf" provider="heartbeat" type="Filesystem">
    <instance_attributes id="d">
      <nvpair id="d1" name="device" value="/dev/shared"/><nvpair id="d2" name="directory" value="/srv/data"/>
      <nvpair id="d3" name="fstype" value="ext4"/>
    </instance_attributes>
  </primitive>
</resources>
<constraints><rsc_location id="first" rsc="data" node="node2" score="1"/></constraints>
<rsc_defaults><meta_attributes id="r"><nvpair id="r1" name="resource-stickiness" value="100"/></meta_attributes></rsc_defaults>
<op_defaults><meta_attributes id="o"><nvpair id="o1" name="timeout" value="120s"/></meta_attributes></op_defaults>
</configuration><status/></cib>`

const startCluster = `setsid corosync -f &>/run/corosync.log & echo $! >/run/corosync.pid.lab
	until corosync-cfgtool -s &>/dev/null; do kill -0 $!; sleep 0.5; done
	PCMK_logfile=/run/pacemaker.log setsid pacemakerd &>/dev/null & echo $! >/run/pacemaker.pid.lab`

func TestSoakPacemakerFailsOverAndRefusesTheUnsafeReturn(t *testing.T) {
	if !*soak {
		t.Skip("SKIPPED: it takes minutes, and so runs only under -soak")
	}
	const patience = 2 * time.Minute
	l := Start(t, Serving)
	defer l.KillPeer()
	defer func() {
		for _, node := range []Machine{Here, Peer} {
			if t.Failed() {
				log, _ := node("cat /run/corosync.log | tail -n 5; grep -vE 'info: |trace' /run/pacemaker.log | tail -n 40 | cut -c1-260")
				t.Log(log)
			}
		}
	}()
	await := func(what string, node Machine, script string) {
		t.Helper()
		took := l.Await(what, patience, func() bool {
			time.Sleep(time.Second) // The cluster needs the processors.
			_, err := node(script)
			return err == nil
		})
		t.Logf("%s: %v", what, took)
	}
	l.Config = "[defaults]\npath_timeout = \"30s\"\n"
	l.Target(`target lun 0 32M; mkdir -p "$(</sys/kernel/config/target/dbroot)/pr"; mkfs.ext4 -q -E lazy_itable_init=0 /dev/shm/lun0`)
	l.askHost("new-disk")
	l.BootPeer("boot 1G")
	l.Login(Spec)
	l.On(Peer, `modprobe -a crc32_generic rdma_rxe rdma_ucm nbd ublk_drv
		ip link set eth1 address 02:00:00:00:01:02 mtu 9000 up; ip address add 198.51.100.2/24 dev eth1; rdma link add rxe1 type rxe netdev eth1
		mkdir -p /etc/srpd; echo "$1" >/etc/srpd/srpd.toml; ln -sf "$2" /usr/local/bin/srpd
		setsid srpd daemon &>/run/srpd.log &
		srpd wait`, l.Config+fmt.Sprintf("export = %q", *exports), os.Getenv(workVariable)+"/bin/srpd")
	for i, node := range []Machine{Here, Peer} {
		l.On(node, setUpNode+`
			echo "$3" >/var/lib/pacemaker/cib/cib.xml; chown 189:189 /var/lib/pacemaker/cib/cib.xml
			`+startCluster, fmt.Sprint("node", i+1), []string{Spec, Spec1}[i], clusterConfig)
	}
	const mounted = "grep -q ' /srv/data ' /proc/mounts"
	await("node2 to mount", Peer, mounted)
	l.wantKeys("a1", 1)
	l.wantKeys("b2", 1)
	l.On(Peer, "echo before >/srv/data/before; sync; $1", "deploy/fence_srpd_check")

	l.Sh("stonith_admin --fence node2 --timeout 120")
	await("node1 to mount", Here, mounted)
	l.Sh("grep -q before /srv/data/before; echo after >/srv/data/after; sync")

	// The cluster stops on a node that hears of its own fencing, and leaves the mount. It unfences when it is back.
	await("the cluster to stop on node2", Peer, "! grep -qsE '^(pacemaker|corosync)' /proc/[0-9]*/comm")
	l.On(Peer, mounted+"; "+startCluster)
	await("the return to be refused", Peer, "grep -q 'this host was fenced' /run/pacemaker.log")
	l.wantKeys("b2", 0)
	if out, err := Peer("echo stale >/srv/data/stale && sync /srv/data/stale"); err == nil {
		t.Fatalf("WRONG BYTES: the fenced node wrote: %s", out)
	}
	if out := l.On(Peer, `mkdir -p /etc/watchdog.d; cp deploy/fence_srpd_check /etc/watchdog.d
		timeout 8 watchdog --foreground --no-action 2>&1 || true`); !strings.Contains(out, " 255") {
		t.Errorf("the watchdog would not reboot it:\n%s", out)
	}
	l.KillPeer()

	l.Sh(`crm_attribute --name stonith-enabled --update false; kill $(</run/pacemaker.pid.lab)`)
	await("node1 to unmount", Here, "! "+mounted)
	l.Sh(`kill $(</run/corosync.pid.lab); srpd reservation clear /dev/shared; rm /dev/shared /usr/bin/srpd /usr/sbin/fence_srpd
		e2fsck -fn /dev/shm/lun0
		[[ $(debugfs -R 'cat before' /dev/shm/lun0) == before && $(debugfs -R 'cat after' /dev/shm/lun0) == after ]]`)
}
