package simtarget

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"srpd/initiator"
	"srpd/transport"
)

// A Kind is the target software whose habits are copied.
type Kind uint8

const (
	// LIO is Linux's own target.
	LIO Kind = iota
	// SCST differs from LIO in its LUN RESET, in raising a unit attention after each login and for a
	// new size, in its INQUIRY on a port that is unavailable, and in its default serials.
	SCST
	// Illumos takes small IUs, no immediate data and one channel, and answers ABORT TASK with
	// success while the victim still runs.
	Illumos
)

// A CreditCarrier is the IU in which a target returns credits.
type CreditCarrier uint8

// The three carriers.
const (
	InResponse CreditCarrier = iota
	InCredReq
	InAERReq
)

// TargetConfig describes a target. The zero value is LIO with one port.
type TargetConfig struct {
	Kind       Kind
	Ports      int
	Credits    int // 0 means 128, or 64 for SCST.
	CreditsIn  CreditCarrier
	MaxIUBytes int  // 0 means 8276, or 4160 for illumos.
	ALUA       bool // Each port is a group of its own.
	// ExplicitALUA lets a host make a group active, which makes the others standby.
	ExplicitALUA bool
}

type power uint8

const (
	running power = iota
	stopped
	poweredOff
)

// A Target offers the same LUNs on each of its ports.
type Target struct {
	// Intercept sees every command as it arrives, and says what goes wrong with it.
	Intercept func(Command) Fault
	// Admit may refuse a login, with the error that the dialler is to hear.
	Admit func(*Port, Login) error
	// MangleLogin rewrites the SRP_LOGIN_RSP.
	MangleLogin func([]byte) []byte

	fabric      *Fabric
	config      TargetConfig
	guid        transport.GUID
	ports       []*Port
	mapped      []mapping
	luns        []*LUN // Mapped or not.
	tasks       []*task
	power       power
	withholding bool
	// blockBytesAtZero is that of the last disk at LUN 0.
	blockBytesAtZero int
}

type mapping struct {
	number initiator.LUN
	lun    *LUN
}

// AddTarget adds a running target with no LUNs.
func (f *Fabric) AddTarget(config TargetConfig) *Target {
	if config.Kind == SCST {
		config.Credits = cmp.Or(config.Credits, 64)
	}
	config.Credits = cmp.Or(config.Credits, 128)
	if config.Kind == Illumos {
		config.MaxIUBytes = cmp.Or(config.MaxIUBytes, 4160)
	}
	config.MaxIUBytes = cmp.Or(config.MaxIUBytes, 8276)
	t := &Target{fabric: f, config: config, guid: 0x0200c0ffee000000 + transport.GUID(len(f.targets)+1)<<8}
	f.targets = append(f.targets, t)
	for i := range max(config.Ports, 1) {
		n := len(f.ports) + 1
		p := &Port{
			target: t,
			index:  i,
			gid:    transport.NewGID(0xfe80<<48, t.guid+transport.GUID(i+1)),
			dest:   netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}), 5555),
			Local: transport.Endpoint{
				Port:     transport.PortName{Device: "sim0", Number: i + 1},
				GID:      transport.NewGID(0xfe80<<48, 0x0200c0ffee000021+transport.GUID(i)),
				NodeGUID: 0x0200c0ffee000020,
				IP:       netip.AddrFrom4([4]byte{198, 19, 0, byte(i + 1)}),
			},
		}
		t.ports, f.ports = append(t.ports, p), append(f.ports, p)
	}
	return t
}

// Port returns a port, counting from 0.
func (t *Target) Port(i int) *Port { return t.ports[i] }

// Spec is the way to a port by IP.
func (t *Target) Spec(port int) initiator.Target {
	return initiator.Target{Address: transport.Address{Dest: t.ports[port].dest}, IDExt: t.guid, IOCGUID: t.guid}
}

// NativeSpec is the way to a port by InfiniBand service ID.
func (t *Target) NativeSpec(port int) initiator.Target {
	address := transport.Address{DGID: t.ports[port].gid, PKey: 0xffff, ServiceID: transport.ServiceID(t.guid)}
	return initiator.Target{Address: address, IDExt: t.guid, IOCGUID: t.guid}
}

// AddLUN makes a LUN and maps it. SCST's default serial comes from the device's name, here its
// number, and so is the same on every target.
func (t *Target) AddLUN(number initiator.LUN, config LUNConfig) *LUN {
	if t.config.Kind == SCST {
		config.Serial = cmp.Or(config.Serial, fmt.Sprintf("%08x", 0x27cddc71+uint64(number)))
	}
	lun := t.fabric.NewLUN(config)
	t.Map(number, lun)
	return lun
}

// Map offers lun under a number, in place of what was there. Nil leaves the number empty.
// Commands that have arrived run on against the LUN that they found.
func (t *Target) Map(number initiator.LUN, lun *LUN) {
	t.mapped = slices.DeleteFunc(t.mapped, func(m mapping) bool { return m.number == number })
	for _, k := range t.tasks {
		k.unmapped = k.unmapped || k.LUN == number && k.lun != lun
	}
	for _, m := range t.mapped {
		t.attention(m.lun, SenseLUNsChanged)
	}
	if lun == nil {
		return
	}
	if number == 0 {
		t.blockBytesAtZero = lun.config.BlockBytes
	}
	t.mapped = append(t.mapped, mapping{number, lun})
	if !slices.Contains(t.luns, lun) {
		t.luns, lun.targets = append(t.luns, lun), append(lun.targets, t)
	}
}

func (t *Target) lookup(number initiator.LUN) *LUN {
	for _, m := range t.mapped {
		if m.number == number {
			return m.lun
		}
	}
	return nil
}

func (t *Target) attention(lun *LUN, s Sense) {
	for _, p := range t.ports {
		for _, n := range p.nexuses {
			n.raise(lun, s)
		}
	}
}

// Stop disconnects every channel and refuses logins. Caches are kept, and commands run on.
func (t *Target) Stop() {
	t.power = stopped
	for _, p := range t.ports {
		p.Disconnect()
	}
}

// PowerOff makes the target vanish without a word, with its commands and its caches.
func (t *Target) PowerOff() {
	t.power = poweredOff
	for _, p := range t.ports {
		for _, ch := range p.channels() {
			ch.close(false)
			ch.outbox.reset()
		}
		p.nexuses = nil
	}
	for len(t.tasks) > 0 {
		t.tasks[0].end()
	}
	for _, lun := range t.luns {
		lun.loseCache()
		lun.Reservations.losePower()
	}
}

// Start ends Stop or PowerOff. Like LIO, it raises no unit attention.
func (t *Target) Start() {
	t.power = running
	for _, p := range t.ports {
		p.kick()
	}
}

// Restart disconnects, loses commands and caches, and is back at once.
func (t *Target) Restart() {
	t.Stop()
	t.PowerOff()
	t.Start()
}

// WithholdCredits keeps back all credits. Ending it returns them in a request of the target's own.
func (t *Target) WithholdCredits(on bool) {
	t.withholding = on
	for _, p := range t.ports {
		for _, ch := range p.channels() {
			ch.offerCredits()
		}
	}
}

// Unstick lets every command that Fault.Stuck or LUN.Stall holds in the backend finish.
func (t *Target) Unstick() {
	for _, lun := range t.luns {
		lun.stalled = false
	}
	t.each(func(k *task) {
		if k.fault.Stuck = false; k.stage == stuck {
			k.land()
		}
	})
}

// Commands counts the commands that the target is working on.
func (t *Target) Commands() int { return len(t.tasks) }

// each visits the tasks that exist now, skipping any that end meanwhile.
func (t *Target) each(visit func(*task)) {
	lives := make([]taskRef, len(t.tasks))
	for i, k := range t.tasks {
		lives[i] = k.ref()
	}
	for _, r := range lives {
		if r.alive() {
			visit(r.task)
		}
	}
}

// dummy is what LIO reads from at a LUN 0 that is not mapped, or nil if it refuses the read.
func (t *Target) dummy(k *task) *LUN {
	const blocks = 64
	k.decode()
	if t.config.Kind != LIO || t.blockBytesAtZero == 0 || k.LBA+k.Blocks > blocks {
		return nil
	}
	data := make([]byte, blocks*t.blockBytesAtZero)
	junk(data)
	dummy := t.fabric.NewLUN(LUNConfig{SizeBytes: int64(len(data)), BlockBytes: t.blockBytesAtZero})
	dummy.Poke(data, 0)
	dummy.dummy = true
	return dummy
}
