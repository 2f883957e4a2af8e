package initiator_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestTraceDecodesMessagesAndIsLoggedWithALostConnection(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{WriteCache: true}})
	for range 100 {
		b.ok(b.read(0, 512))
	}
	b.ok(b.writeFUA(4096, 1024, 'Z'))
	b.failNext(1, sim.Op.IsRead, sim.Fault{Sense: sim.SenseReadError})
	r := b.read(512, 512)
	b.within(time.Second, "the read", func() bool { return r.done })

	messages := b.sessions[0].Trace()
	equal(t, "length", len(messages), 128)
	text := fmt.Sprint(messages)
	mentions(t, text, "LUN 0: WRITE block 8+2", "SYNCHRONIZE CACHE", "good; credits +1", "LUN 0: READ block 1+1", "unrecovered read error")
	equal(t, "user data", strings.Contains(text, "ZZ") || strings.Contains(text, "5a 5a"), false)

	b.port(0).Disconnect()
	b.awaitPath(0, initiator.PathDown, time.Second)
	equal(t, "logged", b.logged("its last messages", "unrecovered read error"), 1)
}
