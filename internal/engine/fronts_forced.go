//go:build forcefronts

package engine

func init() { ForceFronts = true }
