//go:build soak

package cm

import "testing"

func TestSoakSearch(t *testing.T) {
	for _, s := range []search{{lanes: 1, faults: 2, restarts: 1}, {lanes: 2, faults: 1, restarts: 1}} {
		t.Run(s.String(), s.test)
	}
}
