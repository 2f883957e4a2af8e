// Package seeds drives the real initiator through seeded faults and checks it against a model
// disk. It is all test code.
//
//	go test ./internal/testing/seeds                               a quick share
//	go test ./internal/testing/seeds -run Seeds -seeds 100000      a soak of every mode
//	go test ./internal/testing/seeds -run Seeds/multipath -seed 7  one history, traced
//
// A seed picks a target, LUNs, settings, a workload and a set of faults, and replays exactly. Every
// read is checked, and the medium is checked at every flush, stored write and cache loss. Then the
// faults stop: all I/O must end, and every buffer and connection must come home.
//
// The gaps that docs/faults.md lists are left out:
//   - a target that lies: about a flush, or as SCST's reset does about a LUN that has been unmapped;
//   - a failed write-back that is reported to another host's flush, or that or a lost cache to a dead connection;
//   - a clone in the disk's own place, or a disk of its name there whose samples cannot be read;
//   - a swap under a busy connection, with no notice;
//   - the open writes of a host that is not fenced.
//
// Where writes are answered early, a read may also overtake the notice of a lost cache. Under
// "trust" no cache is lost.
package seeds
