package config

import (
	"bytes"
	"crypto/rand"
	"regexp"
	"slices"
	"sync"

	"go.yaml.in/yaml/v4"
)

// All that makes a real configuration large is its lists, and the YAML library
// spends up to 500 bytes on an item. So it is shown one placeholder for each
// long run of simple items. A pattern cannot tell a list from a comment or a
// string that looks like one, but the library can: a run counts only if its
// placeholder comes back as an item of a list.

// minRun is the fewest items that are worth a placeholder.
const minRun = 32

const (
	simpleItem = `(\w(?:[\w.:/%-]*\w)?|"[\w.:/%-]+"|'[\w.:/%-]+')`
	comment    = `#[\t -~\pL\pN\pP]*`
	lineEnd    = `(?: +` + comment + `| *)\r?\n(?: *(?:` + comment + `)?\r?\n)*`
)

// A listStyle's pattern matches an item's lead, the item, and all up to the next.
type listStyle struct {
	pattern    *regexp.Regexp
	terminator string
}

// listStyles are compiled on demand, which spares small files and other commands.
var listStyles = sync.OnceValue(func() []listStyle {
	return []listStyle{
		{regexp.MustCompile(`(?m)^( *- +)` + simpleItem + lineEnd), ""},
		{regexp.MustCompile(`()` + simpleItem + ` *,(?:` + lineEnd + `)?[ \t]*`), ","},
	}
})

// A run is consecutive items of a list.
type run struct {
	placeholder string
	shown       string // the placeholder as an item
	start, end  int32  // in the text
	items       []match
}

// A match is the place of an item in the text. Its line counts from its run's first.
type match struct{ start, valueStart, valueEnd, line int32 }

func findRuns(text []byte) (runs []*run) {
	for _, style := range listStyles() {
		runs = append(runs, style.findRuns(text)...)
	}
	slices.SortFunc(runs, func(a, b *run) int { return int(a.start - b.start) })
	return runs
}

func (s listStyle) findRuns(text []byte) (runs []*run) {
	var (
		items []match
		lead  []byte
	)
	// The first and last item stay, for they may be parts of something else.
	endRun := func() {
		if len(items) >= minRun {
			r := &run{placeholder: "run" + rand.Text(), start: items[1].start, end: items[len(items)-1].start, items: slices.Clone(items[1 : len(items)-1])}
			r.shown = string(lead) + r.placeholder + s.terminator
			for i := 1; i < len(r.items); i++ {
				before := r.items[i-1]
				r.items[i].line = before.line + int32(bytes.Count(text[before.start:r.items[i].start], []byte("\n")))
			}
			runs = append(runs, r)
		}
		items = items[:0]
	}
	for at := 0; ; {
		m := s.pattern.FindSubmatchIndex(text[at:])
		if m == nil {
			endRun()
			return runs
		}
		start, end := at+m[4], at+m[5]
		if m[0] != 0 || !bytes.Equal(text[at+m[2]:start], lead) || isNullWord(text[start:end]) {
			endRun()
		}
		lead = text[at+m[2] : start]
		if text[start] == '"' || text[start] == '\'' {
			start, end = start+1, end-1
		}
		items = append(items, match{start: int32(at + m[0]), valueStart: int32(start), valueEnd: int32(end)})
		at += m[1]
	}
}

func isNullWord(word []byte) bool { return bytes.EqualFold(word, []byte("null")) }

// withPlaceholders blanks the runs, so that all else keeps its line.
func withPlaceholders(text []byte, runs []*run) []byte {
	shown, at := make([]byte, 0, len(text)), int32(0)
	for _, r := range runs {
		if r.start < at {
			continue // It is in the comments of the one before.
		}
		shown = append(append(shown, text[at:r.start]...), r.shown...)
		for _, c := range text[r.start:r.end] {
			if c != '\n' {
				c = ' '
			}
			shown = append(shown, c)
		}
		at = r.end
	}
	return append(shown, text[at:]...)
}

// confirm moves from hoped to found the runs whose placeholders are items of lists.
func confirm(n *yaml.Node, hoped map[string]*run, found map[*yaml.Node]*run) {
	for _, child := range n.Content {
		if r := hoped[child.Value]; r != nil && n.Kind == yaml.SequenceNode && child.Kind == yaml.ScalarNode && child.Style == 0 {
			found[child] = r
			delete(hoped, child.Value)
		}
		confirm(child, hoped, found)
	}
}
