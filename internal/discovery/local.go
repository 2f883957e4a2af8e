package discovery

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"srpd/transport"
	"srpd/transport/ports"
)

// glance lists the local ports cheaply enough to do every second.
//
// An Ethernet port gets only its name and its network interface's state. Reading its own state
// takes the kernel's network lock, and logs "speed is unknown" each time on a virtual interface.
func glance(sysfs ports.Sysfs) []ports.Port {
	class := filepath.Join(string(sysfs), "class/infiniband")
	var all []ports.Port
	for _, device := range names(class) {
		for _, number := range names(filepath.Join(class, device, "ports")) {
			n, err := strconv.Atoi(number)
			if err != nil {
				continue
			}
			name, dir := transport.PortName{Device: device, Number: n}, filepath.Join(class, device, "ports", number)
			if attribute(dir, "link_layer") != "InfiniBand" {
				netdev := filepath.Join(string(sysfs), "class/net", attribute(dir, "gid_attrs/ndevs/0"))
				all = append(all, ports.Port{Endpoint: transport.Endpoint{Port: name}, State: attribute(netdev, "operstate")})
			} else if p, ok := sysfs.Find(name); ok {
				all = append(all, p)
			}
		}
	}
	return all
}

// names lists a sysfs folder. One that is missing is empty.
func names(dir string) []string {
	entries, _ := os.ReadDir(dir)
	all := make([]string, len(entries))
	for i, e := range entries {
		all[i] = e.Name()
	}
	return all
}

// attribute reads a sysfs file. One that is missing or refuses is empty.
func attribute(dir, name string) string {
	b, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(b))
}
