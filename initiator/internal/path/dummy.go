package path

// While no disk is mapped at LUN 0, Linux's target answers there with a small dummy, and gives no notice. The dummy
// refuses writes, and reads past its end. To any other read it says GOOD, and sends whatever was in the target's memory.

import (
	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/scsi"
)

const (
	// dummyBlocks is eight pages of the largest usual size. The dummy counts in blocks of 512 bytes, whatever the disk had.
	dummyBlocks  = 8 * (64 << 10) / 512
	inquiryBytes = 36
)

type presence struct {
	question *channel.Question
	// asked is the last tag that was sent before the INQUIRY under way, and upTo before one that found a disk.
	asked, upTo descriptors.Tag
	wanted      descriptors.Tag // The latest that anybody waits for.
}

// DummyAnswers reports whether the dummy would answer a read that ends at an offset.
func (p *Path) DummyAnswers(end int64) bool {
	return p.LUN == 0 && end <= dummyBlocks*int64(p.info.Capacity.BlockBytes)
}

// PresentAfter reports whether the LUN has shown a disk since a tag was sent. If not, it is asked, and the disk
// will be woken.
func (p *Path) PresentAfter(tag descriptors.Tag) bool {
	k := &p.presence
	if k.wanted = max(k.wanted, tag); tag > k.upTo && k.asked == 0 {
		if k.question == nil {
			k.question = channel.NewQuestion(p.Unit, scsi.Inquiry(inquiryBytes), inquiryBytes, p.hearPresence)
		}
		k.asked = p.env.LastTag
		p.Channel().Put(k.question)
	}
	return tag <= k.upTo
}

func (p *Path) hearPresence(data []byte, r scsi.Result) {
	k := &p.presence
	asked := k.asked
	if k.asked = 0; showsDisk(data, r) {
		k.upTo = asked
		p.PresentAfter(k.wanted)
	} else {
		p.Revalidate()
	}
	p.Wake()
}

// ifPresent passes a sample on only after an INQUIRY has shown a disk.
func (p *Path) ifPresent(done func(sample []byte, final bool)) func([]byte, bool) {
	return func(sample []byte, final bool) {
		if sample == nil {
			done(nil, final)
			return
		}
		p.Query(scsi.Inquiry(inquiryBytes), inquiryBytes, func(data []byte, r scsi.Result) {
			if showsDisk(data, r) {
				done(sample, final)
			} else {
				p.Revalidate()
				done(nil, false)
			}
		})
	}
}

func showsDisk(inquiry []byte, r scsi.Result) bool {
	return r.Action() == scsi.Done && len(inquiry) > 0 && !scsi.NotADisk(scsi.Inquiry(inquiryBytes), inquiry)
}
