//go:build lab

package lab

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// Block is the size of a load's requests.
	Block = 4096
	// LoadBytes is how much of the start of a device or file a load uses.
	LoadBytes = loadWorkers * blocksPerWorker * Block

	loadWorkers     = 8
	blocksPerWorker = 128
)

// Open opens a device or file for direct I/O.
func (l *Lab) Open(path string, flags int) *os.File {
	l.Helper()
	fd, err := unix.Open(path, flags|unix.O_DIRECT|unix.O_CLOEXEC, 0o644)
	if err != nil {
		l.Fatalf("open %s: %v", path, err)
	}
	return os.NewFile(uintptr(fd), path)
}

// Buffer returns memory aligned for direct I/O.
func Buffer(size int) []byte {
	buf := make([]byte, size+Block)
	return buf[-uintptr(unsafe.Pointer(&buf[0]))%Block:][:size]
}

// Stamp fills buf with bytes that no other offset or version has. Version 0 is all zeroes.
func Stamp(buf []byte, offset int64, version uint64) []byte {
	if version == 0 {
		clear(buf)
		return buf
	}
	for at := 0; at < len(buf); at += 8 {
		binary.LittleEndian.PutUint64(buf[at:], (uint64(offset)+uint64(at)+version<<44)*0x9e3779b97f4a7c15)
	}
	return buf
}

// A Load keeps writing blocks, never flushing, and checks each read against the last write.
type Load struct {
	lab      *Lab
	file     *os.File
	versions [LoadBytes / Block]uint64 // Each worker has its own share.
	rounds   [loadWorkers]atomic.Uint64
	stopping atomic.Bool
	running  atomic.Int32

	mu    sync.Mutex
	err   error
	stall time.Duration
}

// StartLoad starts a load on a device or file whose first LoadBytes are zero.
func (l *Lab) StartLoad(path string) *Load {
	l.Helper()
	load := &Load{lab: l, file: l.Open(path, os.O_RDWR)}
	l.Cleanup(func() { load.stopping.Store(true) })
	for worker := range loadWorkers {
		buf := Buffer(2 * Block)
		load.running.Add(1)
		go load.work(worker, buf[:Block], buf[Block:])
	}
	load.AwaitProgress()
	return load
}

func (d *Load) work(worker int, got, want []byte) {
	defer d.running.Add(-1)
	random := rand.New(rand.NewPCG(1, uint64(worker)))
	pick := func() int64 { return int64(worker*blocksPerWorker + random.IntN(blocksPerWorker)) }
	for !d.stopping.Load() {
		block := pick()
		d.versions[block]++
		Stamp(want, block*Block, d.versions[block])
		d.timed(func() error { _, err := d.file.WriteAt(want, block*Block); return err })

		block = pick()
		d.timed(func() error {
			if _, err := d.file.ReadAt(got, block*Block); err != nil {
				return err
			}
			return d.check(block, got, want)
		})
		d.rounds[worker].Add(1)
		// Leave the emulated CPUs some time for the test's own commands.
		time.Sleep(20 * time.Millisecond)
	}
}

func (d *Load) check(block int64, got, scratch []byte) error {
	if !bytes.Equal(got, Stamp(scratch, block*Block, d.versions[block])) {
		return fmt.Errorf("WRONG BYTES: block %d does not hold its write number %d", block, d.versions[block])
	}
	return nil
}

func (d *Load) timed(request func() error) {
	start := time.Now()
	err := request()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stall = max(d.stall, time.Since(start))
	if err != nil && d.err == nil {
		d.err = err
		d.stopping.Store(true)
	}
}

// MustBeClean ends the test if a request has failed or read wrong bytes.
func (d *Load) MustBeClean() {
	d.lab.Helper()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lab.Must(d.err)
}

// AwaitProgress waits until every worker has finished another round, and returns how long that took.
func (d *Load) AwaitProgress() time.Duration {
	d.lab.Helper()
	var before [loadWorkers]uint64
	for i := range before {
		before[i] = d.rounds[i].Load()
	}
	return d.lab.Await("I/O on "+d.file.Name(), Patience, func() bool {
		d.MustBeClean()
		for i := range before {
			if d.rounds[i].Load() == before[i] {
				return false
			}
		}
		return true
	})
}

// TakeStall returns the longest request since the last call.
func (d *Load) TakeStall() (stall time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	stall, d.stall = d.stall, 0
	return stall
}

// Finish stops the load, flushes, and checks every block.
func (d *Load) Finish() {
	d.lab.Helper()
	d.stopping.Store(true)
	d.lab.Await("the load to stop", Patience, func() bool { return d.running.Load() == 0 })
	d.MustBeClean()
	d.lab.Must(d.file.Sync())
	d.verify(d.file)
	d.lab.Must(d.file.Close())
}

// Verify checks that a file holds all the writes of a finished load.
func (d *Load) Verify(path string) {
	d.lab.Helper()
	file, err := os.Open(path)
	d.lab.Must(err)
	defer file.Close()
	d.verify(file)
}

func (d *Load) verify(from io.ReaderAt) {
	d.lab.Helper()
	all, scratch := Buffer(LoadBytes), make([]byte, Block)
	_, err := from.ReadAt(all, 0)
	d.lab.Must(err)
	for block := range int64(len(d.versions)) {
		d.lab.Must(d.check(block, all[block*Block:][:Block], scratch))
	}
}
