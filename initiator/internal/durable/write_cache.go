package durable

// SCST's LUN RESET turns a write cache on, for every host. Those with ib_srp have read that it is off,
// and send no flushes. So a host whose own reset did that turns it off again, and flushes what got in.

import (
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

const maxCacheTries = 5

type cacheSetting struct {
	// tries is how many are left, if the cache was off before this host's latest reset.
	tries int
	// by is the connection of the one under way.
	by session.Login
}

func (f *Fencer) noteCacheSetting(p *path.Path) {
	if !f.g.Info.WriteCache && p.Info().Mode.CacheKnown {
		f.cache.tries = maxCacheTries
	}
}

// RestoreCacheSetting takes the next step, if there is one.
func (f *Fencer) RestoreCacheSetting() {
	k := &f.cache
	if k.tries == 0 || k.by.Up() {
		return
	}
	p := f.g.Pick((*path.Path).Usable)
	switch {
	case p == nil || p.ModeStale():
		return
	case !p.Info().Mode.WriteCache:
		*k = cacheSetting{}
		return
	}
	k.tries, k.by = k.tries-1, p.Session.Login()
	p.Query(scsi.ModeSenseCaching(scsi.ModeBytes), scsi.ModeBytes, func(data []byte, r scsi.Result) {
		cdb, page, ok := scsi.TurnCacheOff(data)
		if r.Action() != scsi.Done || !ok {
			k.by = session.Login{}
			return
		}
		p.Tell(cdb, page, func() bool { return p.Group() == f.g }, func(r scsi.Result) {
			k.by = session.Login{}
			if r.Action() == scsi.Done {
				p.Logf(env.Info, "the reset turned the write cache of LUN %v on, and it is now off again", p.LUN)
				k.tries = 0
				f.store.wantFlush()
				f.g.InspectAll(nil)
			}
		})
	})
}
