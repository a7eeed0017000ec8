package config

import (
	"slices"
	"testing"
)

func TestReload(t *testing.T) {
	const before = "peers: 192.0.2.2\ninterfaces: [{name: ib0}]"
	const live = `
peers: 192.0.2.3
allow: 203.0.113.0/24
dscp: 26
cnp_dscp: 40
max_rate: 1gbit
log_level: debug
dcqcn: {gain: 0.5}
interfaces: [{name: ib0, addresses: 198.51.100.1/24}]`
	for name, c := range map[string]struct {
		next, applied string
		restart       []string
	}{
		"nothing":                 {before, before, nil},
		"every live key":          {live, live, nil},
		"the default written out": {before + "\nmetrics: 127.0.0.1:9791", before, nil},
		"both kinds":              {live + "\nport: 1\nconnections: 2", live, []string{"port", "connections"}},
		"an interface's own":      {"peers: 192.0.2.2\ninterfaces: [{pkey: 1, mtu: 9000}]", before, []string{"ib0.mtu", "ib0.pkey"}},
		"an added interface":      {"peers: 192.0.2.2\ninterfaces: [{name: ib0}, {pkey: 1}]", before, []string{"interfaces"}},
		"a renamed interface":     {"peers: 192.0.2.2\ninterfaces: [{name: ib7}]", before, []string{"interfaces"}},
		"bind in place of peers":  {"bind: eth0", before, []string{"ib0.bind"}},
	} {
		t.Run(name, func(t *testing.T) {
			running := mustParse(t, before, Flags{})
			applied, restart := running.Reload(mustParse(t, c.next, Flags{}))
			if !slices.Equal(restart, c.restart) {
				t.Errorf("restart for %q, want %q", restart, c.restart)
			}
			if d := diff(mustParse(t, c.applied, Flags{}), applied); d != "" {
				t.Error(d)
			}
			if d := diff(mustParse(t, before, Flags{}), running); d != "" {
				t.Errorf("the running configuration changed: %s", d)
			}
		})
	}
}

func TestReloadDoesNotOpenTheSubnetThatIsBeingLeft(t *testing.T) {
	running := mustParse(t, "bind: eth0\npeers: 192.0.2.2", Flags{})
	for next, peers := range map[string]int{"bind: eth1": 1, "bind: eth0": 0} {
		if applied, _ := running.Reload(mustParse(t, next, Flags{})); len(applied.Interfaces[0].Peers) != peers {
			t.Errorf("after %q the peers are %v, want %d", next, applied.Interfaces[0].Peers, peers)
		}
	}
}
