package verbs

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"srpd/transport"
	"srpd/transport/ports"
)

// A sockaddr is the bytes of a C socket address. Nil lets the kernel choose.
type sockaddr []byte

// sockaddrs gives the two ends of a connection, or says what this host lacks for it.
func sockaddrs(a transport.Address, sysfs ports.Sysfs) (src, dst sockaddr, err error) {
	all, err := sysfs.Scan()
	if len(all) == 0 && err != nil {
		return nil, nil, fmt.Errorf("list the RDMA ports: %w", err)
	}
	if len(all) == 0 {
		return nil, nil, fmt.Errorf("%w on this host: load the adapter's driver, or add Soft-RoCE with "+
			"'rdma link add rxe0 type rxe netdev NETDEV'", transport.ErrNoDevice)
	}
	if !a.Native() {
		if a.Src.IsValid() {
			if src, err = sockaddrIP(a.Src); err != nil {
				return nil, nil, err
			}
		}
		dst, err = sockaddrIP(a.Dest)
		return src, dst, err
	}

	if !slices.ContainsFunc(all, func(p ports.Port) bool { return p.InfiniBand }) {
		return nil, nil, fmt.Errorf("%w with an InfiniBand port on this host: on RoCE or iWARP, "+
			"give the target as dest=ADDRESS:PORT instead of dgid", transport.ErrNoDevice)
	}
	if !a.AnyPort() {
		i := slices.IndexFunc(all, func(p ports.Port) bool { return p.InfiniBand && a.From(p.Endpoint) })
		if i < 0 {
			return nil, nil, fmt.Errorf("%w with the InfiniBand port %s", transport.ErrNoDevice, a.LocalPort())
		}
		p := all[i]
		if !p.Active() {
			return nil, nil, fmt.Errorf("%w: local port %s is %s", transport.ErrNoRoute, p.Port, p.State)
		}
		// The kernel takes the P_Key from the source, whose service ID must be left to it.
		src = sockaddrIB(p.GID, a.PKey, 0, 0)
	}
	return src, sockaddrIB(a.DGID, a.PKey, a.ServiceID, ^transport.ServiceID(0)), nil
}

func sockaddrIB(gid transport.GID, pkey transport.PKey, service, mask transport.ServiceID) sockaddr {
	b := make(sockaddr, 48)
	binary.NativeEndian.PutUint16(b, unix.AF_IB)
	binary.BigEndian.PutUint16(b[2:], uint16(pkey))
	copy(b[8:], gid[:])
	binary.BigEndian.PutUint64(b[24:], uint64(service))
	binary.BigEndian.PutUint64(b[32:], uint64(mask))
	return b
}

func sockaddrIP(a netip.AddrPort) (sockaddr, error) {
	b := make(sockaddr, unix.SizeofSockaddrInet6)
	binary.BigEndian.PutUint16(b[2:], a.Port())
	if ip := a.Addr().Unmap(); ip.Is4() {
		binary.NativeEndian.PutUint16(b, unix.AF_INET)
		copy(b[4:], ip.AsSlice())
		return b, nil
	}
	binary.NativeEndian.PutUint16(b, unix.AF_INET6)
	copy(b[8:], a.Addr().AsSlice())
	if zone := a.Addr().Zone(); zone != "" {
		index, err := strconv.ParseUint(zone, 10, 32)
		if err != nil {
			netdev, err := net.InterfaceByName(zone)
			if err != nil {
				return nil, fmt.Errorf("%w: no network interface is named %q", transport.ErrNoRoute, zone)
			}
			index = uint64(netdev.Index)
		}
		binary.NativeEndian.PutUint32(b[24:], uint32(index))
	}
	return b, nil
}

// ip is invalid for any other family.
func (b sockaddr) ip() netip.Addr {
	switch binary.NativeEndian.Uint16(b) {
	case unix.AF_INET:
		return netip.AddrFrom4([4]byte(b[4:]))
	case unix.AF_INET6:
		return netip.AddrFrom16([16]byte(b[8:]))
	}
	return netip.Addr{}
}

// checkSource spares a login the wait for a route that can never come.
func checkSource(src netip.Addr) error {
	src = src.WithZone("").Unmap()
	if !src.IsValid() || src.IsUnspecified() {
		return nil
	}
	own, err := net.InterfaceAddrs()
	if err != nil || slices.ContainsFunc(own, func(a net.Addr) bool {
		prefix, _ := netip.ParsePrefix(a.String())
		return prefix.Addr() == src
	}) {
		return nil // If it cannot be known, the kernel decides.
	}
	return fmt.Errorf("src: this host has no address %v; 'srpd identity' lists those of its ports", src)
}
