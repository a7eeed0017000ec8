package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"ipoibd/internal/testkit/lab"
)

type options struct {
	scenarios, contenders string
	rounds, seconds       int
	ipoibd, baseline      string
	flags                 string
	nebula                string
	tools                 string
	samples               string
}

func main() {
	if len(os.Args) > 1 && os.Args[1] == relayCommand {
		fmt.Fprintln(os.Stderr, "relay:", runRelay(os.Args[2:]))
		os.Exit(1)
	}

	cache, _ := os.UserCacheDir()
	var o options
	flag.StringVar(&o.scenarios, "scenarios", "*", "comma-separated `names` or patterns of the scenarios to run")
	flag.StringVar(&o.contenders, "contenders", "*", "comma-separated `names` of the contenders: ipoibd, baseline, wireguard-go, nebula, relay, vxlan, bare")
	flag.IntVar(&o.rounds, "rounds", 5, "trials behind each median")
	flag.IntVar(&o.seconds, "seconds", 3, "length of a trial; slow paths take a multiple of it")
	flag.StringVar(&o.ipoibd, "ipoibd", "", "the `binary` to measure (default: build the checkout)")
	flag.StringVar(&o.baseline, "baseline", "", "another ipoibd `binary` to measure a change against, or \"release\" for the latest release")
	flag.StringVar(&o.flags, "flags", "", "further `arguments` for ipoibd")
	flag.Func("nebula", "`directory` that holds nebula and nebula-cert (default: those in PATH)", func(dir string) (err error) {
		o.nebula, err = filepath.Abs(dir)
		return err
	})
	flag.StringVar(&o.tools, "tools", filepath.Join(cache, "ipoibd"), "`directory` that keeps wireguard-go")
	flag.StringVar(&o.samples, "samples", "", "write every sample to this JSON `file`")
	flag.Usage = usage
	flag.Parse()
	if flag.NArg() > 0 || o.rounds < 1 || o.seconds < 1 {
		usage()
		os.Exit(2)
	}
	if err := run(&o); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func usage() {
	fmt.Fprint(os.Stderr, "A quick comparison:\n  sudo make bench BENCHFLAGS='-scenarios tcp-1500 -contenders ipoibd,wireguard-go -rounds 3 -seconds 2'\n\nFlags:\n")
	flag.PrintDefaults()
	fmt.Fprintln(os.Stderr, "\nScenarios:")
	for _, s := range scenarios() {
		fmt.Fprintf(os.Stderr, "  %-26s %s\n", s.name, s.rows[0].title)
	}
}

func run(o *options) error {
	chosen, err := choose(scenarios(), o.scenarios, func(s scenario) string { return s.name })
	if err != nil {
		return err
	}
	names := strings.Split(o.scenarios, ",")
	chosen = slices.DeleteFunc(chosen, func(s scenario) bool { return s.onlyByName && !slices.Contains(names, s.name) })
	selected, err := choose(contenders(o), o.contenders, func(c contender) string { return c.name })
	if err != nil {
		return err
	}
	// Only the contenders that some scenario uses need to be installed.
	selected = slices.DeleteFunc(selected, func(c contender) bool { return !slices.ContainsFunc(chosen, c.runsIn) })
	if err := findIPoIBD(o); err != nil {
		return fmt.Errorf("building ipoibd: %w", err)
	}
	for _, c := range selected {
		if c.install != nil {
			if err := c.install(); err != nil {
				return fmt.Errorf("installing %s: %w", c.name, err)
			}
		}
	}
	lab.Isolate()

	results, failed := measure(o, chosen, selected)
	r := newReport(chosen, selected, results)
	fmt.Printf("\n%s\n%s; medians of %d rounds of %d s.\n", r.table(), describeMachine(), o.rounds, o.seconds)
	fmt.Print(r.losses())
	if o.samples != "" {
		failed = errors.Join(failed, results.save(o.samples))
	}
	return failed
}

// choose returns the items whose names match any of the comma-separated patterns.
func choose[T any](items []T, patterns string, name func(T) string) ([]T, error) {
	wanted := map[string]bool{}
	for pattern := range strings.SplitSeq(patterns, ",") {
		found := false
		for _, item := range items {
			if ok, _ := path.Match(pattern, name(item)); ok {
				wanted[name(item)] = true
				found = true
			}
		}
		if !found {
			return nil, fmt.Errorf("nothing is named %q: see -h", pattern)
		}
	}
	return slices.DeleteFunc(items, func(item T) bool { return !wanted[name(item)] }), nil
}

// measure continues after a failed trial, so that one failure does not waste a long run.
func measure(o *options, chosen []scenario, selected []contender) (results, error) {
	all := results{}
	failures := 0
	for round := range o.rounds {
		for _, s := range chosen {
			for i := range selected {
				c := selected[(round+i)%len(selected)] // Each round starts with another contender.
				if !c.runsIn(s) || c.predates(s) {
					continue
				}
				fmt.Fprintf(os.Stderr, "%d/%d %-26s %-13s", round+1, o.rounds, s.name, c.name)
				t := &trial{contender: c, seconds: o.seconds, flags: strings.Fields(o.flags), results: all}
				t.run(s.run)
				if t.failed {
					failures++
				}
				fmt.Fprintln(os.Stderr)
			}
		}
	}
	if failures > 0 {
		return all, fmt.Errorf("%d trials failed", failures)
	}
	return all, nil
}
