package roce_test

import (
	"errors"
	"testing"

	"ipoibd/roce"
)

func TestPSNWraps(t *testing.T) {
	last := roce.PSN(1<<24 - 1)
	if got := last.Add(3); got != 2 || got.Sub(last) != 3 || last.Sub(got) != -3 || got.Add(-3) != last {
		t.Errorf("three past the last PSN is %d", got)
	}
	if roce.PSN(1<<23).Sub(0) >= 0 {
		t.Error("half the space ahead must count as the past")
	}
}

func TestPathMTUFollowsTheLink(t *testing.T) {
	for link, want := range map[int]roce.PathMTU{351: 0, 352: 256, 1119: 512, 1280: 1024, 1500: 1024, 4191: 2048, 9000: 4096} {
		if got := roce.PathMTUFor(link); got != want || roce.PathMTUOfCode(got.Code()) != want {
			t.Errorf("link MTU %d: path MTU %d with code %d, want %d", link, got, got.Code(), want)
		}
	}
}

func TestUDChecksKeysAndReportsTheGID(t *testing.T) {
	arrival := path4
	arrival.Index = 3
	for _, c := range []struct {
		ours, theirs roce.PKey
		qkey         roce.QKey
		want         error
	}{
		{0x800a, 0x000a, 1, nil},
		{0x000a, 0x800a, 1, nil},
		{0x000a, 0x000a, 1, roce.ErrPKey},
		{0x800a, 0x800b, 1, roce.ErrPKey},
		{0x8000, 0x8000, 1, roce.ErrPKey},
		{0xffff, 0xffff, 2, roce.ErrQKey},
	} {
		sent := roce.UD{QPN: 7, PKey: c.theirs, QKey: c.qkey}.Packet(9, nil)
		r, p, err := read(arrival, encode(arrival, &sent))
		if err != nil {
			t.Fatal(err)
		}
		done, err := roce.UD{QPN: 9, PKey: c.ours, QKey: 1}.Receive(r, &p)
		if !errors.Is(err, c.want) || err == nil && (done.Index != 3 || done.SrcQPN != 7) {
			t.Errorf("%+v: %+v, %v", c, done, err)
		}
	}
}
