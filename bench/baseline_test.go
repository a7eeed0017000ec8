package main

import (
	"os"
	"path/filepath"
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
		{"cluster-scrapers-pages", 20, 30, "1.50 × baseline"},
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

func TestABaselineIsLeftOutOnlyIfItLacksTheScenariosFlag(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "ipoibd")
	if err := os.WriteFile(binary, []byte("#!/bin/sh\necho --key-file\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	old := contender{name: baseline, binary: &binary}
	if !old.predates(hostKeyStream()) {
		t.Error("a baseline without host keys is run with them")
	}
	if old.predates(scenario{needsFlag: "--key-file"}) || old.predates(scenario{}) {
		t.Error("a baseline is left out of a scenario that it can run")
	}
}
