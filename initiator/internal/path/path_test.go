package path_test

import (
	"errors"
	"testing"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/internal/testing/simtarget"
)

func TestRankPrefersOptimizedPathsAndAvoidsRestingOnes(t *testing.T) {
	r := parttest.New(t, 3, policy.Settings{})
	paths := r.Group.Paths
	want := func(why string, p *path.Path) {
		t.Helper()
		if r.Group.Best((*path.Path).Usable) != p {
			t.Fatal(why)
		}
	}
	r.Target.Port(0).SetAccess(simtarget.Standby)
	r.Target.Port(1).SetAccess(simtarget.NonOptimized)
	r.Run(10 * time.Second)
	want("the optimized path is not the best", paths[2])
	paths[2].Rest(env.Read, 0, errors.New("failed"))
	want("a resting path is better than a non-optimized one", paths[1])
	r.Run(2 * time.Second)
	want("the rest has not ended, though the path reads", paths[2])
}

func TestARestDoublesWhileThePathKeepsFailing(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	p := r.Group.Paths[0]
	for _, want := range []float64{1, 2, 4, 8, 16, 32, 32} {
		began := r.Now()
		p.Rest(env.Read, 0, errors.New("failed"))
		r.RunUntil(time.Minute, func() bool { return p.RestCause() == nil })
		if got := (r.Now() - began).Round(time.Second).Seconds(); got != want {
			t.Fatalf("rested for %v s, want %v", got, want)
		}
	}
}

func TestARecordEndsWithAnInterruption(t *testing.T) {
	r := parttest.New(t, 2, policy.Settings{})
	var records path.Records[int]
	r.OnInterrupt = records.Forget
	g, cut, steady := r.Group, r.Group.Paths[0], r.Group.Paths[1]
	*records.Of(g, cut), *records.Of(g, steady) = 1, 2
	r.Target.Port(0).Cut()
	r.Run(time.Second)
	if *records.Of(g, cut) != 0 || *records.Of(g, steady) != 2 {
		t.Errorf("the records are %d and %d", *records.Of(g, cut), *records.Of(g, steady))
	}
	steady.Unbind()
	if first := records.Of(g, steady); first == records.Of(g, steady) {
		t.Error("a record is kept for a path of no disk")
	}
}
