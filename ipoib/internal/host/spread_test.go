package host

import (
	"fmt"
	"net/netip"
	"testing"

	"ipoibd/cm"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

// hostWith returns an ipoibd with a path for each device, local prefix and remote address.
func hostWith(paths ...[3]string) *host {
	h := &host{engine: cm.New(cm.Config{}), out: new(outbox), identity: identity{instance: 1, qpn: 0x48}}
	for i, p := range paths {
		e := &gid.Entry{Index: roce.GIDIndex(i), Device: p[0], Address: netip.MustParsePrefix(p[1]), MTU: 1500}
		for use := range e.Ports {
			e.Ports[use] = []uint16{0xc000}
		}
		h.paths = append(h.paths, path.New(1, e, roce.GIDOf(netip.MustParseAddr(p[2]))))
		h.paths[i].Hear(1)
	}
	h.active = h.paths[0]
	return h
}

func TestOnePathIsChosenForEachDevice(t *testing.T) {
	const first, second, other = "192.0.2.1/24", "192.0.2.11/24", "203.0.113.1/24"
	for want, paths := range map[string][][3]string{
		"[0]":   {{"eth0", first, "192.0.2.2"}, {"eth0", first, "192.0.2.12"}, {"eth1", other, "192.0.2.2"}},
		"[0 1]": {{"eth0", first, "192.0.2.2"}, {"eth1", second, "192.0.2.2"}},
		"[0 2]": {{"eth0", first, "192.0.2.2"}, {"eth1", second, "192.0.2.2"}, {"eth1", second, "192.0.2.12"}},
		"[1 2]": {{"eth0", first, "203.0.113.2"}, {"eth0", first, "192.0.2.2"}, {"eth1", other, "203.0.113.2"}},
	} {
		h, all := hostWith(paths...), func(*path.Path) bool { return true }
		var got []roce.GIDIndex
		for _, p := range h.onePerDevice(all) {
			got = append(got, p.Key().Index)
		}
		if fmt.Sprint(got) != want {
			t.Errorf("of %v it chose %v, want %s", paths, got, want)
		}
		if h.instance = 0; len(h.onePerDevice(all)) != 1 {
			t.Errorf("another stack is sent to by several of %v", paths)
		}
	}
}

func TestAPathIsSetAsideOnlyIfAnotherAloneAnswers(t *testing.T) {
	for _, tc := range []struct {
		answers []int
		active  int
	}{{nil, 0}, {[]int{0, 1}, 0}, {[]int{1, 0}, 0}, {[]int{1}, 1}} {
		h := hostWith([3]string{"eth0", "192.0.2.1/24", "192.0.2.2"}, [3]string{"eth1", "203.0.113.1/24", "203.0.113.2"})
		h.try(1, nil, h.paths[0])
		for _, n := range tc.answers {
			h.answered(2, h.paths[n], 0)
		}
		if h.advanceTrials(h.spread.deadline()); h.active != h.paths[tc.active] {
			t.Errorf("after answers by %v, path %d is active", tc.answers, h.active.Key().Index)
		}
	}
}
