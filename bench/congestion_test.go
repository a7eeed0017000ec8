package main

import "testing"

func TestLostPingsAreCounted(t *testing.T) {
	const output = `PING 198.51.100.1 (198.51.100.1) 56(84) bytes of data.
64 bytes from 198.51.100.1: icmp_seq=1 ttl=64 time=0.061 ms
64 bytes from 198.51.100.1: icmp_seq=2 ttl=64 time=17.5 ms
64 bytes from 198.51.100.1: icmp_seq=4 ttl=64 time=3.20 ms
`
	if tail, lost := new(trial).summarisePings(output); tail != 17.5 || lost != 25 {
		t.Errorf("got %v ms and %v %% lost, want 17.5 and 25", tail, lost)
	}
}
