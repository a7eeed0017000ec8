package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v4"
)

const (
	maxFileSize = 1 << 20
	// maxNodes bounds the document with its aliases expanded. The largest real
	// one, every interface with a full list of peers, is smaller.
	maxNodes = 1 << 18
	maxDepth = 32
	// maxKeys is where reading a mapping stops. Fewer keys exist, so one of those read is unknown.
	maxKeys = 256
)

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fileError(err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err != nil {
		return nil, fileError(err)
	}
	if len(text) > maxFileSize {
		return nil, errors.New("larger than 1 MiB, so not a configuration; check the path given to --config")
	}
	return text, nil
}

func fileError(err error) error {
	cause := errors.Unwrap(err) // without the path, which Error adds
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; make it readable by uid %d", cause, os.Geteuid())
	}
	return fmt.Errorf("%w; give --config the path of a YAML file", cause)
}

// applyYAML walks the node tree instead of decoding into a struct, to keep
// each value's line and its text as written.
func (d *draft) applyYAML(text []byte) error {
	defer limitGarbage()()
	root, err := d.parseYAML(text)
	if err == nil && root != nil {
		err = d.applyRoot(root)
	}
	return blameOddSpace(err, d.text)
}

func (d *draft) applyRoot(root *yaml.Node) error {
	entries, err := d.entries(root, "")
	if err != nil {
		return err
	}
	for _, e := range entries {
		if err := d.applyTop(e); err != nil {
			return err
		}
	}
	return nil
}

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// entry is one key of a mapping, in its canonical spelling, and its value.
type entry struct {
	origin
	node *yaml.Node
}

// entries lists a mapping's keys, followed by those it merges in with "<<".
func (d *draft) entries(n *yaml.Node, parent string) ([]entry, error) {
	if n = resolve(n); isNull(n) {
		return nil, nil
	}
	if n.Kind != yaml.MappingNode {
		return nil, d.at(n, parent).errorf(`expected lines of "key: value", with a space after the colon`)
	}
	var own, merged []entry
	lines := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		if len(own) == maxKeys {
			break
		}
		name, node := resolve(pair[0]), resolve(pair[1])
		if name.ShortTag() == "!!merge" {
			for _, source := range items(node) {
				more, err := d.entries(source, parent)
				if err != nil {
					return nil, err
				}
				merged = addMissing(merged, more)
			}
			continue
		}
		key := strings.ToLower(strings.ReplaceAll(strings.TrimSpace(name.Value), "-", "_"))
		if first, ok := lines[key]; ok {
			return nil, d.at(pair[0], "").errorf("%s is already set on line %d; keep one of the two", quote(key), first)
		}
		lines[key] = pair[0].Line
		own = append(own, entry{d.at(pair[0], key), node})
	}
	return addMissing(own, merged), nil
}

// addMissing appends the entries whose keys are new.
func addMissing(entries, more []entry) []entry {
	for _, e := range more {
		if len(entries) < maxKeys && !slices.ContainsFunc(entries, func(have entry) bool { return have.key == e.key }) {
			entries = append(entries, e)
		}
	}
	return entries
}

// items lets one value stand for a list of one.
func items(n *yaml.Node) []*yaml.Node {
	switch {
	case isNull(n):
		return nil
	case n.Kind == yaml.SequenceNode:
		return n.Content
	}
	return []*yaml.Node{n}
}

func (d *draft) applyTop(e entry) error {
	switch e.key {
	case "interfaces":
		return d.applyInterfaces(e)
	case "dcqcn":
		return d.applyDCQCN(e)
	}
	if s, ok := find(deviceSettings, e.key); ok {
		return applyEntry(d, s, &d.device, e)
	}
	s, ok := find(interfaceSettings, e.key)
	if !ok || s.traits&inherited == 0 {
		return unknownKey(e, atTop)
	}
	d.shared.written[e.key] = e.origin
	return applyEntry(d, s, &d.shared.Interface, e)
}

func (d *draft) applyDCQCN(section entry) error {
	entries, err := d.entries(section.node, section.key)
	if err != nil {
		return err
	}
	for _, e := range entries {
		s, ok := find(dcqcnSettings, e.key)
		if !ok {
			return unknownKey(e, inDCQCN)
		}
		if err := applyEntry(d, s, &d.device.DCQCN, e); err != nil {
			return err
		}
	}
	return nil
}

func (d *draft) applyInterfaces(section entry) error {
	for n, item := range items(section.node) {
		if n == MaxInterfaces {
			return d.at(item, section.key).errorf("more than %d interfaces; run a second daemon on another address for the rest", MaxInterfaces)
		}
		entries, err := d.entries(item, section.key)
		if err != nil {
			return err
		}
		if len(entries) == 0 {
			return d.at(item, section.key).errorf("an empty item; give it a name, or remove it")
		}
		i := d.addInterface(d.at(item, section.key))
		for _, e := range entries {
			if err := d.applyToInterface(i, e); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *draft) applyToInterface(i *draftInterface, e entry) error {
	if e.key == "routes" {
		return d.applyRoutes(i, e)
	}
	s, ok := find(interfaceSettings, e.key)
	if !ok {
		return unknownKey(e, inInterface)
	}
	i.written[e.key] = e.origin
	return applyEntry(d, s, &i.Interface, e)
}

func applyEntry[T any](d *draft, s setting[T], target *T, e entry) error {
	var values []value
	seen := map[string]bool{}
	for _, item := range items(e.node) {
		item = unbracket(item)
		if n := resolve(item); n.Kind != yaml.ScalarNode || isNull(n) {
			return d.at(item, e.key).errorf("expected a plain value here; check the indentation, and quote a value that has brackets or ends in a colon")
		}
		for text, line := range d.scalars(item) {
			if s.isList && seen[text] {
				continue
			}
			seen[text], values = true, append(values, value{text, origin{file: e.file, line: line, key: e.key}})
			if n := len(values); n > maxListLength && n&(n-1) == 0 {
				// A list this long is probably refused. Find out before it takes more memory.
				if err := assignEntry(s, target, e, values); err != nil {
					return err
				}
			}
		}
	}
	d.typed.note(e.key, values)
	return assignEntry(s, target, e, values)
}

func assignEntry[T any](s setting[T], target *T, e entry, values []value) error {
	switch {
	case s.isList:
	case len(values) == 0:
		return e.errorf("has no value; give one, or remove the line for the default")
	case len(values) > 1:
		return e.errorf("takes one value, not a list")
	}
	return s.assign(target, values)
}

// unbracket undoes YAML's reading of [2001:db8::2] as a list, where that is itself an item.
func unbracket(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.SequenceNode && len(n.Content) == 1 && strings.Contains(n.Content[0].Value, ":") {
		return n.Content[0]
	}
	return n
}

// place is a part of the file, worded to follow "belongs".
type place string

const (
	atTop       place = "at the top level"
	inInterface place = "in an item of interfaces"
	inDCQCN     place = "under dcqcn"
	inRoute     place = "in an item of routes"
)

// spelling is a word that an operator may have meant as key.
type spelling struct {
	word, key string
	place     place
}

func spellings() []spelling {
	all := []spelling{{"interfaces", "interfaces", atTop}, {"dcqcn", "dcqcn", atTop}, {"routes", "routes", inInterface}}
	all = append(all, routeSpellings()...)
	for _, word := range []string{"key", "keys", "psk", "secret"} { // or the nearest would be pkey
		all = append(all, spelling{word, "key_file", atTop})
	}
	for _, s := range deviceSettings {
		all = append(all, spelling{s.key, s.key, atTop})
	}
	for _, s := range interfaceSettings {
		for _, word := range []string{s.key, s.flag()[2:]} {
			if s.traits&inherited != 0 {
				all = append(all, spelling{word, s.key, atTop})
			}
			all = append(all, spelling{word, s.key, inInterface})
		}
	}
	for _, s := range dcqcnSettings {
		all = append(all, spelling{s.key, s.key, inDCQCN})
	}
	return all
}

// unknownKey names the nearest known key, preferring one that is valid here.
func unknownKey(e entry, here place) error {
	if key, ok := strings.CutPrefix(e.key, "no_"); ok {
		if s, ok := find(deviceSettings, key); ok && isSwitch(s) {
			return origin{file: e.file, line: e.line}.errorf(`unknown key %s; what %s does is written "%s: false"`, quote(e.key), "--no-"+s.flag()[2:], key)
		}
	}
	word := fmt.Sprintf("%.32s", e.key)
	cost := func(s spelling) int {
		n := 2 * levenshtein.ComputeDistance(word, s.word)
		if s.place != here {
			n++
		}
		return n
	}
	nearest := slices.MinFunc(spellings(), func(a, b spelling) int { return cost(a) - cost(b) })
	at := origin{file: e.file, line: e.line}
	switch {
	case nearest.key == e.key:
		return e.errorf("belongs %s; move it there", nearest.place)
	case nearest.place != here:
		return at.errorf("unknown key %s; did you mean %q, %s?", quote(e.key), nearest.key, nearest.place)
	}
	return at.errorf("unknown key %s; did you mean %q?", quote(e.key), nearest.key)
}

// isSwitch reports whether a setting is true or false.
func isSwitch(s setting[Config]) bool { return slices.Equal(s.show(&Config{}), []string{"false"}) }
