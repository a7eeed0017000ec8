//go:build soak

package sim

import "testing"

func TestSoakSeeds(t *testing.T) { runSeeds(t, *firstSeed, max(*seeds, 100_000)) }
