package initiator

// SCST's LUN RESET turns a write cache on, for every host. Those with ib_srp have read that it is off,
// and send no flushes. So a host whose own reset did that turns it off again, and flushes what got in.

import "srpd/initiator/internal/scsi"

const maxCacheTries = 5

type cacheSetting struct {
	// tries is how many are left, if the cache was off before this host's latest reset.
	tries int
	by    *lunPath // Of the one under way,
	login uint64   // and its connection.
}

func (d *Disk) noteCacheSetting(p *lunPath) {
	if !d.info.WriteCache && p.info.Mode.CacheKnown {
		d.cacheSetting.tries = maxCacheTries
	}
}

func (d *Disk) restoreCacheSetting() {
	k := &d.cacheSetting
	if k.tries == 0 || k.by != nil && k.by.s.Up() && k.by.s.logins == k.login {
		return
	}
	p := d.pick(&command{op: OpFlush})
	switch {
	case p == nil || p.modeInDoubt:
		return
	case !p.info.Mode.WriteCache:
		*k = cacheSetting{}
		return
	}
	k.tries, k.by, k.login = k.tries-1, p, p.s.logins
	p.query(scsi.ModeSenseCaching(scsi.ModeBytes), scsi.ModeBytes, func(data []byte, r scsi.Result) {
		cdb, page, ok := scsi.TurnCacheOff(data)
		if r.Action() != scsi.Done || !ok {
			k.by = nil
			return
		}
		p.s.ch.Tell(p.unit, cdb, page, func() bool { return p.disk == d }, func(r scsi.Result) {
			p.react(r)
			if k.by = nil; r.Action() == scsi.Done {
				d.in.logf(LevelInfo, p.s, d, "the reset turned the write cache of LUN %v on, and it is now off again", p.lun)
				k.tries = 0
				d.wantFlush()
				d.inspectAll(nil)
			}
		})
	})
}
