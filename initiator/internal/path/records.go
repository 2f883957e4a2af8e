package path

import (
	"slices"
)

// Records holds what one part of a disk knows about each of its paths. The zero value is empty.
//
// Forgetting a record is also how a stale answer is told: whoever asked has the old record, and Of gives another.
type Records[T any] struct{ all []record[T] }

type record[T any] struct {
	path  *Path
	value *T
}

// Of returns the record of a path of g, which starts as the zero value. That of any other path is not kept.
func (r *Records[T]) Of(g *Group, p *Path) *T {
	for _, known := range r.all {
		if known.path == p {
			return known.value
		}
	}
	value := new(T)
	if p.group == g {
		r.all = append(r.all, record[T]{p, value})
	}
	return value
}

// Forget must be called whenever a path is interrupted, which includes its leaving the group.
func (r *Records[T]) Forget(p *Path) {
	r.all = slices.DeleteFunc(r.all, func(known record[T]) bool { return known.path == p })
}
