//go:build !race

package cm

var searches = []search{
	{lanes: 1, faults: 3},
	{lanes: 1, faults: 1, restarts: 1},
	{lanes: 2, faults: 2},
	{lanes: 2, restarts: 1},
}
