package daemon

import (
	"context"
	"encoding/hex"

	"srpd/internal/control"
	"srpd/internal/text"
)

// Inspect implements control.Service. It stays outside the gate.
func (d *Daemon) Inspect(ctx context.Context, req control.DeviceRequest) (control.InspectResult, error) {
	ctx, cancel := d.gate.untilShut(ctx)
	defer cancel()
	id, err := d.model.findDevice(req.Device)
	if err != nil {
		return control.InspectResult{}, err
	}
	descriptions, err := d.engine.Describe(ctx, id)
	result := control.InspectResult{Paths: []control.InspectedPath{}}
	for _, one := range descriptions {
		out := control.InspectedPath{LUN: uint64(one.LUN), Sections: []control.Section{}, Error: errorText(one.Err)}
		d.model.read(func() {
			if p := d.model.bySession[one.Session]; p != nil {
				out.Path = p.name
			}
		})
		for _, s := range one.Sections {
			section := control.Section{Name: s.Name, Fields: []control.Field{}, Hex: hex.EncodeToString(s.Data), Error: errorText(s.Err)}
			for _, f := range s.Fields {
				section.Fields = append(section.Fields, control.Field(f))
			}
			out.Sections = append(out.Sections, section)
		}
		result.Paths = append(result.Paths, out)
	}
	return result, err
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return text.Clean(err.Error())
}
