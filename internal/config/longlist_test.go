package config

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v4"
)

// outline lists every node with its line, and each run as the items that it stands for.
func outline(d *document, n *yaml.Node) (lines []string) {
	if n == nil {
		return nil
	}
	for text, line := range d.scalars(n) {
		lines = append(lines, fmt.Sprintf("%d: kind %d, null %t, %q", line, n.Kind, isNull(n), text))
	}
	for _, child := range n.Content {
		lines = append(lines, outline(d, child)...)
	}
	if n.Kind != yaml.ScalarNode {
		lines = append(lines, "end")
	}
	return lines
}

// checkRuns requires that what the library takes means the same with placeholders.
func checkRuns(t *testing.T, text string) (runs int) {
	plain, short := &document{text: []byte(text)}, &document{text: []byte(text)}
	want, err := plain.parseAround(nil)
	got, errWithRuns := short.parseAround(findRuns(short.text))
	if err != nil {
		return 0
	}
	if errWithRuns != nil || !slices.Equal(outline(plain, want), outline(short, got)) {
		t.Fatalf("%q: error %v, or\n%q\ninstead of\n%q", text, errWithRuns, outline(short, got), outline(plain, want))
	}
	return len(short.runs)
}

// listsAndLookalikes returns first the texts that hold a run, and how many do.
func listsAndLookalikes() (texts []string, lists int) {
	words := slices.Repeat([]string{"192.0.2.1", "a", `"2001:db8::"`, "2001:db8::1/64", "'fe80::1%eth0'", "host-1.example"}, 7)
	flow, block := strings.Join(words, ", "), "  - "+strings.Join(words, "\n  - ")+"\n"
	texts = []string{
		"peers: [" + flow + "]\nport: 1",
		"{peers: &a [" + strings.Join(words, ",\n\t") + "], bind: *a}",
		"peers:\n  [" + strings.Join(words, ", # why, not\r\n   ") + "]\nport: 1",
		"peers:\n" + block + "port: 1",
		"peers:\n" + strings.ReplaceAll(block, "\n", " # é\n\n# - b\n") + "port: 1",
		"# " + flow + "\npeers: [null, " + flow + ", null, a, b]",
	}
	return append(texts,
		"peers: "+flow, "peers: {"+flow+"}", "peers: |\n"+block, "peers: a\n"+block,
		`peers: ["`+strings.Repeat("a, ", 50)+`"]`, "peers: [ # "+strings.Join(words, ",\n  ")+"]",
	), len(texts)
}

func TestRunsChangeNoMeaning(t *testing.T) {
	const alphabet = "a0:-,[]{}&*#!?|'\" \t\r\n"
	random := rand.New(rand.NewPCG(1, 2))
	texts, lists := listsAndLookalikes()
	for i, original := range texts {
		if runs := checkRuns(t, original); i < lists && runs != 1 {
			t.Errorf("%d runs in %q", runs, original)
		}
		for range 40 {
			text, at := []byte(original), random.IntN(len(original))
			checkRuns(t, string(slices.Replace(text, at, at+random.IntN(2), alphabet[random.IntN(len(alphabet))])))
		}
	}
}

func FuzzRuns(f *testing.F) {
	texts, _ := listsAndLookalikes()
	for _, text := range texts {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) { checkRuns(t, text) })
}
