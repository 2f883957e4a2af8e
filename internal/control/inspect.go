package control

import "context"

// An InspectResult is what a device's LUN says about itself, by each path.
type InspectResult struct {
	Paths []InspectedPath `json:"paths"`
}

// An InspectedPath has the answers of one path. Error says why some are missing.
type InspectedPath struct {
	Path     string    `json:"path"`
	LUN      uint64    `json:"lun"`
	Sections []Section `json:"sections"`
	Error    string    `json:"error,omitempty"`
}

// A Section is the answer to one SCSI command.
type Section struct {
	Name   string  `json:"name"`
	Fields []Field `json:"fields"`
	Hex    string  `json:"hex,omitempty"` // The answer's bytes.
	Error  string  `json:"error,omitempty"`
}

// A Field is one thing that an answer says.
type Field struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Inspect implements Service.
func (c *Client) Inspect(ctx context.Context, req DeviceRequest) (InspectResult, error) {
	return post[InspectResult](ctx, c, "/v1/inspect", req)
}
