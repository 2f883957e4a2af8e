package engine

import (
	"context"

	"srpd/initiator"
)

// A Description is what a LUN says about itself on one session.
type Description struct {
	initiator.Description
	Session SessionID
}

// Describe asks each of a disk's paths.
func (e *Engine) Describe(ctx context.Context, id initiator.DiskID) ([]Description, error) {
	outcome := make(chan []Description, 1)
	err := initiator.ErrClosed
	e.loop.Call(func() {
		d := e.disk(id)
		if d == nil {
			return
		}
		err = nil
		d.disk.Describe(func(all []initiator.Description) {
			var named []Description
			for _, one := range all {
				session := e.labels[one.Session].id
				one.Session = nil
				named = append(named, Description{one, session})
			}
			outcome <- named
		})
	})
	if err != nil {
		return nil, err
	}
	select {
	case named := <-outcome:
		return named, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
