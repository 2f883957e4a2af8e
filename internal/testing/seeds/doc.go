// Package seeds drives the real initiator through seeded faults and checks it against a model
// disk. It is all test code.
//
//	go test ./internal/testing/seeds                               a quick share
//	go test ./internal/testing/seeds -run Seeds -seeds 100000      a soak of every mode
//	go test ./internal/testing/seeds -run Seeds/multipath -seed 7  one history, traced
//
// A seed picks a target, LUNs, settings, a workload and a set of faults, and replays exactly. Every
// read is checked, and the medium is checked at every flush, FUA write and cache loss. Then the
// faults stop: all I/O must end, and every buffer and connection must come home.
//
// These are left out or excused, because srpd does not survive them:
//   - a command that reaches the backend only after a later LUN RESET was answered;
//   - on SCST, a LUN that is unmapped while a command of it runs;
//   - a live LUN swap with no gap of 250 ms, or with commands already on their way;
//   - cache loss on a live connection whose unit attention is lost, and a read that overtakes it;
//   - a failed write-back whose one report never reaches the host;
//   - a crash of srpd together with cache loss, unless every write is FUA;
//   - a twin that stands in before the host's first write;
//   - a host that writes again while it keeps writes which its peer has overwritten.
package seeds
