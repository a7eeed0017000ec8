package main

import (
	"strings"
	"testing"
)

func TestOnlyALossBeyondTheToleranceIsMarked(t *testing.T) {
	rows := map[string]row{}
	for _, s := range scenarios() {
		for _, r := range s.rows {
			rows[r.name] = r
		}
	}
	for _, c := range []struct {
		row         string
		before, now float64
		want        string
	}{
		{"tcp-1500", 100, 96, "0.96 × baseline"},
		{"tcp-1500", 100, 94, "0.94 × baseline (LOSS)"},
		{"tcp-1500", 100, 120, "1.20 × baseline"},
		{"tcp-no-offload", 100, 94, "0.94 × baseline (LOSS)"},
		{"converge", 1, 0.9, "0.90 × baseline (LOSS)"},
		{"ping", 100, 80, "0.80 × baseline"},
		{"ping", 100, 106, "1.06 × baseline (LOSS)"},
		{"cpu-machine", 100, 106, "1.06 × baseline (LOSS)"},
		{"marks", 200, 150, "0.75 × baseline"},
		{"allocations", 0, 0, "baseline is 0"},
		{"allocations", 0, 1, "baseline is 0 (LOSS)"},
	} {
		r := report{rows: []row{rows[c.row]}, results: results{c.row: {ipoibd: {c.now}, baseline: {c.before}}}}
		if table := r.table(); !strings.HasSuffix(strings.TrimRight(table, " |\n"), c.want) {
			t.Errorf("%+v: the table is\n%s", c, table)
		}
		if line := r.losses(); strings.Contains(line, c.row) != strings.Contains(c.want, "LOSS") {
			t.Errorf("%+v: the summary is %q", c, line)
		}
	}
}
