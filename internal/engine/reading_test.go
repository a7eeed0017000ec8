package engine

import (
	"slices"
	"testing"

	"ipoibd/roce"
)

func TestOnlyASocketFullOfSmallPacketsIsReadAgain(t *testing.T) {
	r := reading{full: 32}
	for _, c := range []struct{ trains, size, want int }{{32, 100, maxReads}, {31, 100, 1}, {32, 60_000, 1}, {0, 0, 1}, {32, 100, maxReads}} {
		reads := 1
		for r.again(slices.Repeat([]roce.Train{{Data: make([]byte, c.size)}}, c.trains)) {
			reads++
		}
		if reads != c.want {
			t.Errorf("%d trains of %d bytes: %d reads, want %d", c.trains, c.size, reads, c.want)
		}
	}
}
