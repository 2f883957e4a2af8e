package initiator

// What the initiator cannot see for itself, and has to be told.

// Fence says that another process may have left writes in flight, or unflushed. I/O is held until
// the LUN has been fenced, and a flush follows.
func (d *Disk) Fence() {
	d.oweFence()
	d.wantFlush = true
}

// FailNextFlush is for a flush whose failure never reached the one who asked for it.
func (d *Disk) FailNextFlush() { d.lost = true }

// Retune takes the optional limits of t. Those of the connection apply from the next login.
func (s *Session) Retune(t Target) {
	s.target.MaxIUBytes, s.target.QueueSize, s.target.Address.RetryCount = t.MaxIUBytes, t.QueueSize, t.Address.RetryCount
	s.target.MaxPerLUN, s.target.MaxTransferBytes = t.MaxPerLUN, t.MaxTransferBytes
	s.Configure(s.settings)
}

// Up reports whether the session is logged in.
func (s *Session) Up() bool { return s.up() }
