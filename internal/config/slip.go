package config

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// This file names the slips of typing that YAML's own messages would leave a riddle.

var (
	tabIndent = regexp.MustCompile(`^[ -]*\t`)
	// oddSpace finds, ahead of any comment, what looks like a space or like nothing.
	oddSpace     = regexp.MustCompile(`^[^#]*?([\x{a0}\x{2000}-\x{200d}\x{202f}\x{205f}\x{2060}\x{3000}\x{feff}])`)
	oddIndent    = regexp.MustCompile(`^ *[\x{a0}\x{2000}-\x{200a}\x{202f}\x{205f}\x{3000}]\pZ*[^#\pZ]`)
	bracketsPort = regexp.MustCompile(`^[^#"']*?(\[[0-9A-Fa-f]*:[^\[\] ]*\]:[0-9]+)`)
)

// lineOf returns a line by its number, or "" if there is none.
func lineOf(text []byte, number int) string {
	for line := range bytes.Lines(text) {
		if number--; number == 0 {
			return strings.TrimRight(string(line), "\r\n")
		}
	}
	return ""
}

// syntaxSlip says what is wrong with a line at which YAML gave up, or "" if it cannot tell.
func syntaxSlip(line string) string {
	if tabIndent.MatchString(line) {
		return "is indented with a tab, which YAML forbids; indent with spaces"
	}
	if strings.HasPrefix(line, "```") {
		return "is a Markdown fence, copied along with the example; remove both such lines"
	}
	if m := bracketsPort.FindStringSubmatch(line); m != nil {
		return fmt.Sprintf("YAML takes the brackets for a list; put the value in quotes: %s", quote(m[1]))
	}
	return spaceSlip(line)
}

func spaceSlip(line string) string {
	m := oddSpace.FindStringSubmatch(line)
	if m == nil {
		return ""
	}
	return fmt.Sprintf("has a no-break space or the like (%U) in %s, which YAML does not take for a space; type an ordinary one", []rune(m[1])[0], quote(line))
}

// blameOddSpace replaces an error about a line with its likely cause, if that
// line or the one above has a character that only looks like a space.
func blameOddSpace(err error, text []byte) error {
	e, ok := errors.AsType[*Error](err)
	if !ok {
		return err
	}
	for _, number := range []int{e.Line, e.Line - 1} {
		line := lineOf(text, number)
		// Within a value such a space is harmless, and the error is about something else.
		key, value, _ := strings.Cut(line, ": ")
		if slip := spaceSlip(line); slip != "" && (value == "" || spaceSlip(key) != "") {
			return origin{file: e.File, line: number}.errorf("%s", slip)
		}
	}
	return err
}

// oddIndents warns of the first line that looks indented and is not. It is
// accepted, as a key of the level above.
func oddIndents(file string, text []byte) []string {
	number := 0
	for line := range bytes.Lines(text) {
		if number++; oddIndent.Match(bytes.TrimRight(line, "\r\n")) {
			return []string{origin{file: file, line: number}.errorf("is indented with no-break spaces, which do not count as indentation; type ordinary ones").Error()}
		}
	}
	return nil
}
