package config

import (
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
)

func manual(t *testing.T, page string) string {
	text, err := os.ReadFile("../../docs/" + page)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestManualHasEveryKey(t *testing.T) {
	text := manual(t, "configuration.md")
	for _, s := range spellings() {
		if !strings.Contains(text, "`"+s.key+"`") {
			t.Errorf("%s is not documented", s.key)
		}
	}
}

func TestManualsExamplesLoad(t *testing.T) {
	text := manual(t, "configuration.md") + manual(t, "setup.md") + manual(t, "hosts-file.md")
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(text, -1)
	if len(examples) == 0 {
		t.Fatal("found no example")
	}
	for _, example := range examples {
		if strings.HasPrefix(example[1], "hosts:") {
			mustParseHosts(t, example[1])
			continue
		}
		// The files that an example names do not exist here.
		_, err := parse(example[1], Flags{})
		if _, onlyFiles := errors.AsType[*ReferencedFileError](err); err != nil && !onlyFiles {
			t.Errorf("%v\n%s", err, example[1])
		}
	}
}
