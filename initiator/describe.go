package initiator

import (
	"srpd/initiator/internal/path"
)

// A Description is what a LUN says about itself by one path.
type Description struct {
	Session  *Session
	LUN      LUN
	Sections []path.Section
	// Err says why some sections are missing.
	Err error
}

// Describe asks each path for its INQUIRY data, vital product data, capacity and port groups.
func (d *Disk) Describe(done func([]Description)) {
	sessions := map[*path.Path]*Session{} // One may be closed meanwhile.
	for _, p := range d.g.Paths {
		sessions[p] = d.in.sessions[p.Session]
	}
	d.g.Describe(func(answers []path.Description) {
		var all []Description
		for _, a := range answers {
			all = append(all, Description{sessions[a.Path], a.Path.LUN, a.Sections, a.Err})
		}
		done(all)
	})
}
