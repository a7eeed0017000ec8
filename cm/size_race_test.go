//go:build race

package cm

// The race detector makes a search ten times slower, and has nothing to find in it.
var searches = []search{{lanes: 1, restarts: 1}, {lanes: 2, faults: 1}}
