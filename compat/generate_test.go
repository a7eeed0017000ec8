package compat

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

var (
	lists = []string{"addresses", "bind", "peers", "allow"}
	// shared keys may stand at the top level, for every interface.
	shared = []string{"bind", "peers", "allow", "group"}
	// distinct keys have a flag only if there is one interface.
	distinct  = []string{"name", "addresses", "pkey", "qpn"}
	flagNames = strings.NewReplacer("addresses", "addr", "peers", "peer", "_", "-")
	// unquoted is what YAML takes as it stands, even in a list.
	unquoted = regexp.MustCompile(`^[\w.+][\w./+ -]*$`)
)

// A generator writes one config, choosing among the forms that YAML and the flags allow.
type generator struct {
	*rand.Rand
	config
	keys []string
}

// generate returns n configs with these keys. A release refuses some, where two settings conflict.
func generate(seed uint64, n int, keys []string) (all []config) {
	random := rand.New(rand.NewPCG(seed, 0))
	for range n {
		g := generator{Rand: random, keys: keys}
		interfaces := 0
		if !g.oneIn(6) {
			interfaces = g.IntN(3)
			g.writeFile(interfaces)
		}
		g.writeFlags(interfaces)
		all = append(all, g.config)
	}
	return all
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func (g *generator) pick(among ...string) string { return among[g.IntN(len(among))] }

// some returns about one in n of the keys that have spellings and that start so, shuffled.
func (g *generator) some(n int, section string) (names []string) {
	for _, i := range g.Perm(len(g.keys)) {
		name, ok := strings.CutPrefix(g.keys[i], section)
		if ok && !strings.Contains(name, ".") && spellings[g.keys[i]] != nil && g.oneIn(n) {
			names = append(names, name)
		}
	}
	return names
}

func (g *generator) values(section, name string) (texts []string) {
	for len(texts) == 0 || slices.Contains(lists, name) && g.oneIn(2) {
		s := spelling{section + name, g.pick(spellings[section+name]...)}
		g.uses, texts = append(g.uses, s), append(texts, s.text)
	}
	return texts
}

func (g *generator) writeFlags(interfaces int) {
	rarity := 8
	if g.file == "" {
		rarity = 2
	}
	for _, section := range []string{"", "interfaces."} {
		for _, name := range g.some(rarity, section) {
			if name == "gso" {
				g.flags = append(g.flags, g.pick("--gso", "--no-gso", "--gso=false", "--gso=yes", "--no-gso=false"))
			} else if interfaces < 2 || !slices.Contains(distinct, name) {
				g.writeFlag(section, name)
			}
		}
	}
	if g.file == "" {
		g.writeFlag("interfaces.", g.pick("peers", "bind"))
	}
}

func (g *generator) writeFlag(section, name string) {
	flag, texts := "--"+flagNames.Replace(name), g.values(section, name)
	if g.oneIn(2) {
		texts = []string{strings.Join(texts, g.pick(",", " ", ", "))}
	}
	for _, text := range texts {
		if g.oneIn(2) {
			g.flags = append(g.flags, flag+"="+text)
		} else {
			g.flags = append(g.flags, flag, text)
		}
	}
}

func (g *generator) writeFile(interfaces int) {
	top := g.entries("", g.some(2, ""))
	inherited := slices.DeleteFunc(g.some(3, "interfaces."), func(name string) bool { return !slices.Contains(shared, name) })
	if underlay := g.pick("peers", "bind"); !slices.Contains(inherited, underlay) {
		inherited = append(inherited, underlay)
	}
	top = append(top, g.entries("interfaces.", inherited)...)
	top = append(top, "dcqcn:"+indent(strings.Join(g.entries("dcqcn.", g.some(2, "dcqcn.")), "\n")))
	top = append(top, "interfaces:"+indent(g.interfaces(interfaces)))
	g.Shuffle(len(top), func(i, j int) { top[i], top[j] = top[j], top[i] })
	g.file = g.encode(g.pick("", "", "---\n", "# A comment.\n\n", "%YAML 1.1\n---\n") + strings.Join(top, "\n") + g.pick("\n", "", "\n...\n", "\n---\n"))
}

func (g *generator) interfaces(n int) string {
	var items []string
	for i := range n {
		names := g.some(2, "interfaces.")
		// Without these, a second interface would nearly always conflict with the first.
		for _, name := range []string{"name", "pkey"}[:i+1] {
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
		entries := g.entries("interfaces.", names)
		if i > 0 && g.oneIn(2) {
			entries = append(entries, g.pick("<<: *i0", "<<: [*i0]"))
		}
		if !slices.Contains(names, "allow") && g.oneIn(3) {
			entries = append(entries, g.pick("allow:", "allow: []", "allow: ~"))
		}
		if n == 1 && g.oneIn(4) {
			return strings.Join(entries, "\n") // A list of one needs no dash.
		}
		items = append(items, fmt.Sprintf("- &i%d%s", i, indent(strings.Join(entries, "\n"))))
	}
	return strings.Join(items, "\n")
}

func indent(text string) string { return strings.ReplaceAll("\n"+text, "\n", "\n  ") }

func (g *generator) entries(section string, names []string) (entries []string) {
	for _, name := range names {
		key := g.pick(name, name, name, strings.ToUpper(name), strings.ReplaceAll(name, "_", "-"), strconv.Quote(" "+name))
		entries = append(entries, key+":"+g.node(g.values(section, name))+g.pick("", "", "  # why"))
	}
	return entries
}

func (g *generator) node(texts []string) string {
	var scalars []string
	for _, text := range texts {
		scalars = append(scalars, g.scalar(text))
	}
	switch g.IntN(6) {
	case 0:
		return " [" + strings.Join(scalars, ", ") + "]"
	case 1:
		return "\n- " + strings.Join(scalars, "\n- ")
	default:
		return " " + g.scalar(strings.Join(texts, g.pick(",", " ", ", ")))
	}
}

func (g *generator) scalar(text string) string {
	if unquoted.MatchString(text) && text != "null" && !g.oneIn(4) {
		return text
	}
	return g.pick(`"`+text+`"`, "'"+text+"'", `" `+text+` "`, "!!str '"+text+"'")
}

// encode saves the text as editors on other systems do.
func (g *generator) encode(text string) string {
	const mark = "\ufeff"
	switch g.IntN(12) {
	case 0:
		return strings.ReplaceAll(text, "\n", "\r\n")
	case 1:
		return mark + text
	case 2:
		data, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(mark+text)))
		return string(data)
	default:
		return text
	}
}
