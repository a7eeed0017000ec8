package config

import (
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
	text := manual(t, "configuration.md") + manual(t, "setup.md")
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(text, -1)
	if len(examples) == 0 {
		t.Fatal("found no example")
	}
	for _, example := range examples {
		mustParse(t, example[1], Flags{})
	}
}
