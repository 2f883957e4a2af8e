package blockdev

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"srpd/initiator"
)

func TestPropertiesStayText(t *testing.T) {
	id := initiator.Identity{
		ID: "36001405ab00000000000000000000000-a206b5225612", Fingerprint: "a206b5225612ff", WWID: "36001405ab00000000000000000000000",
		Vendor: "A  B", Model: `../$x%k"'`, Serial: "1\nID_X=2",
	}
	const common = "ID_VENDOR=A_B\nID_MODEL=..__x_k__\nID_SCSI_SERIAL=1_ID_X=2\n"
	want := "SRPD_ALIAS=db\n" + common + `ID_SERIAL=36001405ab00000000000000000000000
ID_SERIAL_SHORT=6001405ab00000000000000000000000
ID_WWN=0x6001405ab0000000
ID_WWN_WITH_EXTENSION=0x6001405ab00000000000000000000000
ID_WWN_VENDOR_EXTENSION=0x0000000000000000
`
	if diff := cmp.Diff(want, string(properties(id, "db"))); diff != "" {
		t.Error(diff)
	}
	id.ID += "-0123456789ab-lun0"
	if got := string(properties(id, "")); got != common {
		t.Errorf("a second twin has %s", got)
	}
}
