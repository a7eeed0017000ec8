package host

import (
	"net/netip"
	"slices"
	"testing"

	"ipoibd/cm"
	"ipoibd/internal/sched/overload"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

// pathSpec describes a path by its local device, local prefix and remote address.
type pathSpec struct{ device, local, remote string }

// hostWith returns an ipoibd with these live paths. Each has its position as its GID index.
func hostWith(specs ...pathSpec) *host {
	h := newHost(1, cm.New(cm.Config{}), new(tableOutput))
	h.identity.stack = stack{instance: 1, qpn: testQPN}
	for i, spec := range specs {
		p := path.New(1, newEntry(i, spec.device, spec.local), roce.GIDOf(netip.MustParseAddr(spec.remote)), new(path.Census), new(overload.Detector))
		p.Hear(1)
		h.paths.add(p)
	}
	return h
}

func TestOnePathIsChosenForEachDevice(t *testing.T) {
	const first, second, routed = "192.0.2.1/24", "192.0.2.11/24", "203.0.113.1/24"
	for name, tc := range map[string]struct {
		paths []pathSpec
		want  []roce.GIDIndex
	}{
		"a routed path to the same address is left out": {
			[]pathSpec{{"eth0", first, "192.0.2.2"}, {"eth0", first, "192.0.2.12"}, {"eth1", routed, "192.0.2.2"}},
			[]roce.GIDIndex{0},
		},
		"two devices may share a remote address": {
			[]pathSpec{{"eth0", first, "192.0.2.2"}, {"eth1", second, "192.0.2.2"}},
			[]roce.GIDIndex{0, 1},
		},
		"different remote addresses are preferred": {
			[]pathSpec{{"eth0", first, "192.0.2.2"}, {"eth1", second, "192.0.2.2"}, {"eth1", second, "192.0.2.12"}},
			[]roce.GIDIndex{0, 2},
		},
		"direct paths are preferred to the active one": {
			[]pathSpec{{"eth0", first, "203.0.113.2"}, {"eth0", first, "192.0.2.2"}, {"eth1", routed, "203.0.113.2"}},
			[]roce.GIDIndex{1, 2},
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := hostWith(tc.paths...)
			every := func(*path.Path) bool { return true }
			var got []roce.GIDIndex
			for _, p := range h.paths.onePerDevice(every) {
				got = append(got, p.Key().Index)
			}
			if !slices.Equal(got, tc.want) {
				t.Errorf("it chose paths %v, want %v", got, tc.want)
			}
			h.identity.instance = 0
			if n := len(h.paths.onePerDevice(every)); n != 1 {
				t.Errorf("it chose %d paths to another stack, want 1", n)
			}
		})
	}
}

func TestASuspectPathIsReplacedOnlyIfItIsSilentAndAnotherAnswers(t *testing.T) {
	for _, tc := range []struct {
		answering  []int
		wantActive int
	}{{nil, 0}, {[]int{0, 1}, 0}, {[]int{1, 0}, 0}, {[]int{1}, 1}} {
		h := hostWith(pathSpec{"eth0", "192.0.2.1/24", "192.0.2.2"}, pathSpec{"eth1", "203.0.113.1/24", "203.0.113.2"})
		h.paths.suspect(1, nil, h.paths.all[0])
		for _, n := range tc.answering {
			h.receiveReply(2, h.paths.all[n], 0)
		}
		h.paths.advance(h.paths.deadline())
		if h.paths.active != h.paths.all[tc.wantActive] {
			t.Errorf("after replies by paths %v, path %d is active", tc.answering, h.paths.active.Key().Index)
		}
	}
}
