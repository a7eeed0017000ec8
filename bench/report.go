package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
)

// results holds samples by row and then by contender.
type results map[string]map[string][]float64

func (r results) add(row, contender string, value float64) {
	if r[row] == nil {
		r[row] = map[string][]float64{}
	}
	r[row][contender] = append(r[row][contender], value)
}

func (r results) median(row, contender string) (value float64, ok bool) {
	s := slices.Sorted(slices.Values(r[row][contender]))
	if len(s) == 0 {
		return 0, false
	}
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2, true
}

func (r results) save(path string) error {
	data, err := json.MarshalIndent(r, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(data, '\n'), 0o644)
}

// A report is the rows and contenders of a run that have samples.
type report struct {
	rows       []row
	contenders []string
	results
}

func newReport(chosen []scenario, field []contender, samples results) report {
	r := report{results: samples}
	for _, s := range chosen {
		r.rows = append(r.rows, s.rows...)
	}
	r.rows = slices.DeleteFunc(r.rows, func(row row) bool { return samples[row.name] == nil })
	for _, c := range field {
		if slices.ContainsFunc(r.rows, func(row row) bool { return samples[row.name][c.name] != nil }) {
			r.contenders = append(r.contenders, c.name)
		}
	}
	return r
}

// table is Markdown, aligned so that it also reads well in a terminal.
func (r report) table() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	line := func(cells []string) { fmt.Fprintf(w, "| %s\t|\n", strings.Join(cells, "\t| ")) }
	heading := slices.Concat([]string{"Measure", "Unit"}, r.contenders, []string{"Ratio and target"})
	line(heading)
	line(slices.Repeat([]string{"---"}, len(heading)))
	for _, row := range r.rows {
		cells := []string{row.title, row.unit}
		for _, c := range r.contenders {
			cell := ""
			if value, ok := r.median(row.name, c); ok {
				cell = figure(value)
			}
			cells = append(cells, cell)
		}
		var verdicts []string
		for _, goal := range row.targets {
			if verdict := r.judge(row.name, goal); verdict != "" {
				verdicts = append(verdicts, verdict)
			}
		}
		if verdict, _ := r.compare(row); verdict != "" {
			verdicts = append(verdicts, verdict)
		}
		line(append(cells, strings.Join(verdicts, "; ")))
	}
	_ = w.Flush()
	return text.String()
}

// judge returns nothing if the run lacks a figure that the target needs.
func (r results) judge(row string, goal target) string {
	value, ok := r.median(row, ipoibd)
	if !ok {
		return ""
	}
	var words []string
	if goal.versus != "" {
		other, ok := r.median(cmp.Or(goal.onRow, row), goal.versus)
		if !ok {
			return ""
		}
		value /= other
		words = append(words, strings.TrimSpace(fmt.Sprintf("%.2f × %s %s", value, goal.versus, goal.onRow)))
	}
	var bounds []string
	met := true
	if goal.atLeast != 0 {
		bounds, met = append(bounds, fmt.Sprintf("≥ %g", goal.atLeast)), value >= goal.atLeast
	}
	if goal.atMost != 0 {
		bounds, met = append(bounds, fmt.Sprintf("≤ %g", goal.atMost)), met && value <= goal.atMost
	}
	if bounds != nil {
		outcome := "MISSED"
		if met {
			outcome = "met"
		}
		words = append(words, fmt.Sprintf("(%s: %s)", strings.Join(bounds, ", "), outcome))
	}
	return strings.Join(words, " ")
}

// figure writes three significant digits, with no exponent and at most three decimals.
func figure(value float64) string {
	if value == 0 {
		return "0"
	}
	decimals := 2 - int(math.Floor(math.Log10(math.Abs(value))))
	return fmt.Sprintf("%.*f", min(max(decimals, 0), 3), value)
}
