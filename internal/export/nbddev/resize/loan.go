package resize

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

var errLoanEnded = errors.New("the process that held the device's socket has closed it")

// A loan is a descriptor that another process may copy.
type loan struct {
	PID, FD int
	// Device and Inode tell it from a later one with the same numbers.
	Device, Inode uint64
}

func lend(file *os.File) (l loan, err error) {
	raw, err := file.SyscallConn() // Fd would make it blocking.
	if err != nil {
		return l, err
	}
	var stat unix.Stat_t
	controlErr := raw.Control(func(fd uintptr) { l.FD, err = int(fd), unix.Fstat(int(fd), &stat) })
	l.PID, l.Device, l.Inode = os.Getpid(), stat.Dev, stat.Ino
	return l, errors.Join(controlErr, err)
}

func (l loan) borrow() (*os.File, error) {
	fd := -1
	lender, err := unix.PidfdOpen(l.PID, 0)
	if err == nil {
		fd, err = unix.PidfdGetfd(lender, l.FD, 0)
		_ = unix.Close(lender)
	}
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EBADF) {
		return nil, errLoanEnded
	} else if err != nil {
		return nil, fmt.Errorf("pidfd_getfd (it takes CAP_SYS_PTRACE): %w", err)
	}
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Dev != l.Device || stat.Ino != l.Inode {
		_ = unix.Close(fd)
		return nil, errLoanEnded
	}
	return os.NewFile(uintptr(fd), "borrowed"), nil
}

func (l loan) ended() bool {
	file, err := l.borrow()
	_ = file.Close()
	return errors.Is(err, errLoanEnded)
}

type wireLoans struct{ Socket, Outbox loan }

func (w wire) lend() (wireLoans, error) {
	socket, socketErr := lend(w.socket)
	outbox, outboxErr := lend(w.outbox)
	return wireLoans{socket, outbox}, errors.Join(socketErr, outboxErr)
}

func (l wireLoans) borrow() (w wire, err error) {
	if w.socket, err = l.Socket.borrow(); err != nil {
		return wire{}, err
	}
	if w.outbox, err = l.Outbox.borrow(); err != nil {
		w.close()
		return wire{}, err
	}
	return w, nil
}
