//go:build soak

package sim

import (
	"testing"
	"time"
)

func TestSoakSeeds(t *testing.T) { runSeeds(t, *firstSeed, max(*seeds, 100_000)) }

func TestSoakEncryptedSeeds(t *testing.T) {
	runSeedsOf(t, RunEncrypted, *firstSeed, max(*seeds, 10_000))
}

func TestSoakEveryCombinationOfTroubles(t *testing.T) {
	for n := range uint(4) << len(troubles) {
		endureSet(t, *firstSeed+uint64(n), n)
	}
}

func TestSoakAThousandHostsWithOneList(t *testing.T) { meshPackets(t, 1000, time.Minute) }
