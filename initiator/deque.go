package initiator

// A deque is a ring that grows to its working size and then allocates no more.
type deque[T comparable] struct {
	ring    []T // Its length is a power of two.
	head, n int
}

func (q *deque[T]) at(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }
func (q *deque[T]) front() T    { return *q.at(0) }

func (q *deque[T]) makeRoom() {
	if q.n == len(q.ring) {
		bigger := make([]T, max(2*q.n, 8))
		for i := range q.n {
			bigger[i] = *q.at(i)
		}
		q.ring, q.head = bigger, 0
	}
}

func (q *deque[T]) pushBack(v T) {
	q.makeRoom()
	*q.at(q.n) = v
	q.n++
}

func (q *deque[T]) pushFront(v T) {
	q.makeRoom()
	q.head = (q.head - 1) & (len(q.ring) - 1)
	*q.at(0) = v
	q.n++
}

func (q *deque[T]) pop() T {
	var zero T
	v := q.front()
	*q.at(0) = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.n--
	return v
}

func (q *deque[T]) remove(v T) {
	for range q.n {
		if other := q.pop(); other != v {
			q.pushBack(other)
		}
	}
}
