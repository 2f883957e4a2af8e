package scsi

// ReadKeys is PERSISTENT RESERVE IN, for n bytes of the registered keys.
func ReadKeys(n int) CDB { return CDB{0: 0x5e, 7: byte(n >> 8), 8: byte(n)} }

// ParseKeys decodes READ KEYS. A key appears once for each port that has registered it.
func ParseKeys(b []byte) (keys []uint64, err error) {
	if len(b) < 8 || uint64(be.Uint32(b[4:])) >= 8 && len(b) < 16 {
		return nil, malformed("READ KEYS")
	}
	for b = b[8:min(uint64(len(b)), 8+uint64(be.Uint32(b[4:])))]; len(b) >= 8; b = b[8:] {
		keys = append(keys, be.Uint64(b))
	}
	return keys, nil
}
