// Package deque is a queue that grows to its working size and then allocates no more.
package deque

// A Deque is a ring. The zero value is empty.
type Deque[T comparable] struct {
	ring    []T // Its length is a power of two.
	head, n int
}

func (q *Deque[T]) at(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

// Len is the number of items.
func (q *Deque[T]) Len() int { return q.n }

// Front returns the first item, which must exist.
func (q *Deque[T]) Front() T { return *q.at(0) }

func (q *Deque[T]) makeRoom() {
	if q.n == len(q.ring) {
		bigger := make([]T, max(2*q.n, 8))
		for i := range q.n {
			bigger[i] = *q.at(i)
		}
		q.ring, q.head = bigger, 0
	}
}

// PushBack adds a last item.
func (q *Deque[T]) PushBack(v T) {
	q.makeRoom()
	*q.at(q.n) = v
	q.n++
}

// PushFront adds a first item.
func (q *Deque[T]) PushFront(v T) {
	q.makeRoom()
	q.head = (q.head - 1) & (len(q.ring) - 1)
	*q.at(0) = v
	q.n++
}

// Pop removes and returns the first item, which must exist.
func (q *Deque[T]) Pop() T {
	var zero T
	v := q.Front()
	*q.at(0) = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.n--
	return v
}

// Remove takes v out, wherever it is.
func (q *Deque[T]) Remove(v T) {
	for range q.n {
		if other := q.Pop(); other != v {
			q.PushBack(other)
		}
	}
}

// Any reports whether some item matches.
func (q *Deque[T]) Any(match func(T) bool) bool {
	for i := range q.n {
		if match(*q.at(i)) {
			return true
		}
	}
	return false
}
