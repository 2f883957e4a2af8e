package path

import (
	"errors"
	"slices"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

// A Description is what a LUN says about itself by one path.
type Description struct {
	Path     *Path
	Sections []Section
	// Err says why some sections are missing.
	Err error
}

// A Section is the answer to one command.
type Section struct {
	Name   string
	Fields []Field
	Data   []byte
	Err    error
}

// A Field is one thing that a section says. Its texts are printable ASCII.
type Field struct{ Name, Value string }

// Describe asks each path for its INQUIRY data, vital product data, capacity and port groups.
func (g *Group) Describe(done func([]Description)) {
	var all []*describing
	for _, p := range g.Paths {
		w := &describing{Description: Description{Path: p}, login: p.Session.Login()}
		all = append(all, w)
		w.ask(inspect.Topics, 0)
	}
	deadline := g.Now() + g.Policy.CommandTimeout
	var stop func()
	stop = g.Sched.Every(env.TickEvery, func() {
		for _, w := range all {
			if w.connected() && g.Now() >= deadline {
				w.Err, w.ended = errors.New("the LUN does not answer"), true
			}
		}
		if slices.ContainsFunc(all, (*describing).connected) {
			return
		}
		stop()
		var descriptions []Description
		for _, w := range all {
			descriptions = append(descriptions, w.Description)
		}
		done(descriptions)
	})
}

type describing struct {
	Description
	login session.Login
	pages []scsi.Page
	ended bool
}

// connected reports whether it goes on, and ends it if its connection has.
func (w *describing) connected() bool {
	if !w.ended && !w.login.Up() {
		w.Err, w.ended = errors.New("the path is down"), true
	}
	return !w.ended
}

func (w *describing) ask(topics []inspect.Topic, attentions int) {
	for len(topics) > 0 && topics[0].Page != scsi.PageList && len(w.pages) > 0 && !slices.Contains(w.pages, topics[0].Page) {
		topics = topics[1:]
	}
	w.ended = w.ended || len(topics) == 0
	if !w.connected() {
		return
	}
	t := topics[0]
	w.Path.Query(t.CDB, t.Length, func(data []byte, r scsi.Result) {
		section, whole := Section{Name: t.Name}, min(scsi.PageBytes(data, t.Page), channel.QueryBytes)
		switch {
		case w.ended:
			return
		case r.Action() == scsi.Attend && attentions < MaxAttentions:
			w.ask(topics, attentions+1)
			return
		case r.Action() != scsi.Done:
			section.Err = r
		case t.Page != scsi.PageList && whole > t.Length:
			t.CDB, t.Length = scsi.VPD(t.Page, whole), whole
			w.ask(append([]inspect.Topic{t}, topics[1:]...), attentions)
			return
		default:
			if t.CDB == scsi.VPD(scsi.PageList, t.Length) {
				w.pages = scsi.ParsePageList(data)
			} else if t.Page != scsi.PageList {
				data = data[:min(len(data), whole)] // LIO pads a page to the length that was asked for.
			}
			section.Data = data
			for _, f := range t.Decode(data) {
				section.Fields = append(section.Fields, Field(f))
			}
		}
		w.Sections = append(w.Sections, section)
		w.ask(topics[1:], attentions)
	})
}
