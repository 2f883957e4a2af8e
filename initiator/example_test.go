package initiator_test

import (
	"context"
	"fmt"
	"log"

	"srpd/config"
	"srpd/initiator"
	"srpd/reactor"
	"srpd/transport/verbs"
)

// A Disk has the four methods of a go-nbd backend.
var _ interface {
	ReadAt(p []byte, off int64) (int, error)
	WriteAt(p []byte, off int64) (int, error)
	Size() (int64, error)
	Sync() error
} = (*initiator.Disk)(nil)

// This opens a LUN with no daemon and no kernel device. It needs a target, so it is compiled but not run.
func Example() {
	target, _, err := config.ParseTarget("id_ext=0200c0ffee000010,ioc_guid=0200c0ffee000010,dest=192.0.2.1:5555")
	if err != nil {
		log.Fatal(err)
	}
	loop, err := reactor.Start()
	if err != nil {
		log.Fatal(err)
	}
	in := initiator.New(loop, verbs.NewDialer(loop, "/sys"), initiator.Options{})
	_, disks, err := in.Open(context.Background(), target, initiator.Settings{})
	if err != nil || len(disks) == 0 {
		log.Fatal("no disk: ", err)
	}

	disk := disks[0]
	if _, err := disk.WriteAt([]byte("hello"), 1<<20); err != nil {
		log.Fatal(err)
	}
	if err := disk.Sync(); err != nil {
		log.Fatal(err)
	}
	word := make([]byte, 5)
	if _, err := disk.ReadAt(word, 1<<20); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(word))

	closed := make(chan struct{})
	loop.Post(func() { in.Close(func() { close(closed) }) })
	<-closed
	loop.Close()
}
