package durable

// A Heap is a File in the memory of this process. The zero value is empty.
type Heap struct {
	parts map[int64][]byte
	size  int64
}

// Size implements File.
func (h *Heap) Size() int64 { return h.size }

// Map implements File, for ranges that do not overlap.
func (h *Heap) Map(offset, length int64) []byte {
	if h.parts == nil {
		h.parts = map[int64][]byte{}
	}
	if h.parts[offset] == nil {
		h.parts[offset], h.size = make([]byte, length), max(h.size, offset+length)
	}
	return h.parts[offset]
}

// Truncate implements File.
func (h *Heap) Truncate(offset int64) {
	for at := range h.parts {
		if at >= offset {
			delete(h.parts, at)
		}
	}
	h.size = min(h.size, offset)
}

// Close implements File.
func (h *Heap) Close(remove bool) {
	if remove {
		*h = Heap{}
	}
}
