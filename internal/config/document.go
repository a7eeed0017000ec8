package config

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// A document is the text of a file on its way to a tree of nodes, within bounded memory.
type document struct {
	file string
	text []byte              // in UTF-8
	runs map[*yaml.Node]*run // by their placeholders
}

func (d *document) at(n *yaml.Node, key string) origin {
	return origin{file: d.file, line: n.Line, key: key}
}

// parseYAML returns the root of the only document, or nil if there is none.
func (d *document) parseYAML(text []byte) (root *yaml.Node, err error) {
	d.text, _, err = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), text)
	if err != nil {
		return nil, origin{file: d.file}.errorf("%w; save the file as UTF-8 text", err)
	}
	var runs []*run
	if len(d.text) > harmlessSize {
		runs = findRuns(d.text)
	}
	if root, err = d.parseAround(runs); err != nil || root == nil {
		return nil, err
	}
	budget := maxNodes
	return root, d.checkSize(root, &budget, 0)
}

// parseAround parses the text with placeholders for the runs. If some of them
// turn out not to be in lists, it tries again without those, and then without any.
func (d *document) parseAround(runs []*run) (*yaml.Node, error) {
	before := readHeap()
	for range 2 {
		root, err := d.parseText(withPlaceholders(d.text, runs), before)
		if len(runs) == 0 || errors.Is(err, errTooCostly) {
			return root, err
		}
		if err != nil {
			// A placeholder may be to blame, so ask about the text as written.
			if root, again := d.parseText(d.text, before); !errors.Is(again, errTooCostly) {
				return root, again
			}
			return nil, err
		}
		hoped, found := map[string]*run{}, map[*yaml.Node]*run{}
		for _, r := range runs {
			hoped[r.placeholder] = r
		}
		if root != nil {
			confirm(root, hoped, found)
		}
		if len(hoped) == 0 {
			d.runs = found
			return root, nil
		}
		runs = slices.DeleteFunc(runs, func(r *run) bool { return hoped[r.placeholder] != nil })
	}
	return d.parseText(d.text, before)
}

func (d *document) parseText(text []byte, before heap) (root *yaml.Node, err error) {
	input := newRation(text, before)
	loader, err := yaml.NewLoader(input)
	for err == nil {
		var doc yaml.Node
		err = loader.Load(&doc)
		input.nextDocument()
		switch {
		case err != nil || len(doc.Content) == 0 || isNull(doc.Content[0]):
		case root != nil:
			return nil, d.at(&doc, "").errorf("a second YAML document starts here; remove the --- and merge the two")
		default:
			root = doc.Content[0]
		}
	}
	if input.exceeded {
		return nil, origin{file: d.file}.errorf("%w", errTooCostly)
	}
	if err != io.EOF { //nolint:errorlint // One that only wraps it is a syntax error.
		return nil, d.syntaxError(err)
	}
	return root, nil
}

// scalars yields the text and line of a node, or of each item of the run that it stands for.
func (d *document) scalars(n *yaml.Node) iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		r := d.runs[n]
		if r == nil {
			yield(resolve(n).Value, n.Line)
			return
		}
		for _, item := range r.items {
			if !yield(string(d.text[item.valueStart:item.valueEnd]), n.Line+int(item.line)) {
				return
			}
		}
	}
}

// syntaxError quotes the line at fault, and the one where the construct began.
func (d *document) syntaxError(err error) error {
	syntax, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return origin{file: d.file}.errorf("not valid YAML: %w", err)
	}
	at, from := origin{file: d.file, line: syntax.Mark.Line}, syntax.ContextMark.Line
	if syntax.Stage == yaml.ReaderStage {
		return at.errorf("%s; save the file as UTF-8 text", syntax.Message)
	}
	for _, number := range []int{at.line, from} {
		if slip := syntaxSlip(lineOf(d.text, number)); slip != "" {
			return origin{file: d.file, line: number}.errorf("%s", slip)
		}
	}
	excerpt := func(number int) string {
		if line := lineOf(d.text, number); line != "" {
			return " at " + quote(line)
		}
		return ""
	}
	cause := syntax.Message + excerpt(at.line)
	if syntax.ContextMsg != "" && from != at.line {
		cause += fmt.Sprintf(", %s from line %d%s", syntax.ContextMsg, from, excerpt(from))
	}
	return at.errorf(`not valid YAML: %s; there and just above, write "key: value", and line up the keys that belong together`, cause)
}

// checkSize refuses alias bombs and cycles, so that later walks need no limit.
func (d *document) checkSize(n *yaml.Node, budget *int, depth int) error {
	for text := range d.scalars(n) {
		*budget -= 1 + len(text)/16
	}
	if *budget < 0 || depth > maxDepth {
		return d.at(n, "").errorf("too large or too deep with its aliases expanded; write the values out")
	}
	for _, child := range resolve(n).Content {
		if err := d.checkSize(child, budget, depth+1); err != nil {
			return err
		}
	}
	return nil
}
