// Package lab tests the srpd binary in QEMU guests, against Linux's own SRP target on Soft-RoCE and
// on a software InfiniBand subnet.
//
//	go test -tags lab -v -timeout 30m ./internal/testing/lab [-run X] [-kernels 6.1] [-soak]
//
// The test binary plays three parts. On the host it builds srpd and boots a guest for each kernel
// (host.go). In that guest it runs the tests, one after another (lab.go). In a second guest, the
// peer, it runs shell commands for the tests that need a wire or a reboot (peer.go).
package lab
