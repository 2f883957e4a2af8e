// Package seeds drives the real initiator through seeded faults and checks it against a model
// disk. It is all test code.
//
//	go test ./internal/testing/seeds                               a quick share
//	go test ./internal/testing/seeds -run Seeds -seeds 100000      a soak of both modes
//	go test ./internal/testing/seeds -run Seeds/multipath -seed 7  one history, traced
//
// A seed picks a target, LUNs, settings, a workload and a set of faults, and replays exactly. Every
// read is checked, and the medium is checked at every flush, FUA write and cache loss. Then the
// faults stop: all I/O must end, and every buffer and connection must come home.
//
// Four faults are left out, because no initiator can survive them:
//   - a command that reaches the backend only after a later LUN RESET was answered;
//   - a live LUN swap with no gap of 250 ms, or with commands already on their way;
//   - cache loss on a live connection whose unit attention is lost or overtaken;
//   - a crash of srpd together with cache loss, unless every write is FUA.
package seeds
