package main

import (
	"encoding/xml"
	"fmt"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/internal/export"
)

// reconnectSeconds is how long qemu holds I/O while no daemon listens. A kernel device waits for ever.
const reconnectSeconds = 24 * 60 * 60

// A qemuDisk is a socket export, in the forms that reconnect after a restart. A URI cannot ask for that.
type qemuDisk struct {
	ID      string `json:"id"`
	Qemu    string `json:"qemu"`
	Libvirt string `json:"libvirt"`
}

func newQemuCommand(g *globals) *cobra.Command {
	var libvirt bool
	cmd := &cobra.Command{
		Use:   "qemu TARGET|DEVICE",
		Short: "Print the qemu options or libvirt XML for socket exports",
		Long: `Print, for each socket export of a target or for one device, the options with which qemu
waits through a restart of srpd. Given the plain URI, it fails its I/O instead.
The options suit -drive, -blockdev and --image-opts.`,
		Example: `  qemu-system-x86_64 -drive "if=virtio,$(srpd qemu vm1)" ...
  srpd qemu --libvirt vm1 >disk.xml && virsh attach-device guest disk.xml`,
		Args:              takesArgs(1, 1, "one target or device"),
		ValidArgsFunction: completeFromStatus(g, targetNames, deviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			shown, err := g.client().Show(cmd.Context(), control.NameRequest{Name: followDeviceLink(args[0])})
			if err != nil {
				return err
			}
			disks := qemuDisks(shown.Devices)
			if len(disks) == 0 {
				return &control.Error{Code: control.CodeNotFound, Message: fmt.Sprintf(
					"%.200q has no socket export; see 'srpd list', or log in with --export socket", args[0])}
			}
			return showResult(cmd, g, disks, func(p *page) {
				for _, d := range disks {
					form := d.Qemu
					if libvirt {
						form = d.Libvirt
					}
					for line := range strings.SplitSeq(form, "\n") {
						p.linef("%s", line)
					}
				}
			})
		},
	}
	cmd.Flags().BoolVar(&libvirt, "libvirt", false, "print <disk> elements for libvirt 9.2 or later")
	return cmd
}

func qemuDisks(devices []control.Device) (disks []qemuDisk) {
	for _, d := range devices {
		uri, err := url.Parse(d.Path)
		if err != nil || !strings.HasPrefix(d.Path, export.URIScheme) {
			continue
		}
		socket := uri.Query().Get("socket")
		disks = append(disks, qemuDisk{d.ID, qemuOptions(socket, d.ReadOnly), libvirtDisk(socket, d.ReadOnly, len(disks)+1)})
	}
	return disks
}

func qemuOptions(socket string, readOnly bool) string {
	options := fmt.Sprintf("driver=raw,file.driver=nbd,file.server.type=unix,file.server.path=%s,file.reconnect-delay=%d",
		strings.ReplaceAll(socket, ",", ",,"), reconnectSeconds)
	if readOnly {
		options += ",read-only=on"
	}
	return options
}

// libvirtDisk calls disk 0 vda, and disk 26 vdaa.
func libvirtDisk(socket string, readOnly bool, index int) string {
	letters := ""
	for ; index >= 0; index = index/26 - 1 {
		letters = string(rune('a'+index%26)) + letters
	}
	var escaped strings.Builder
	_ = xml.EscapeText(&escaped, []byte(socket)) // A Builder cannot fail.
	flag := ""
	if readOnly {
		flag = "  <readonly/>\n"
	}
	return fmt.Sprintf(`<disk type='network' device='disk'>
  <driver name='qemu' type='raw'/>
  <source protocol='nbd'>
    <host transport='unix' socket='%s'/>
    <reconnect delay='%d'/>
  </source>
  <target dev='vd%s' bus='virtio'/>
%s</disk>`, &escaped, reconnectSeconds, letters, flag)
}
