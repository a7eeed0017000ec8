package compat

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"testing"
)

// facts are what a program could rely on in one version, each as a sentence. A
// later version may add to them, and must keep them all.
type facts map[string]bool

func (f facts) add(format string, args ...any) { f[fmt.Sprintf(format, args...)] = true }

func (f facts) missingFrom(later facts) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f)), func(fact string) bool { return later[fact] })
}

// addJSON adds each key of a document, with the type of its value.
func (f facts) addJSON(t *testing.T, name, document string) {
	t.Helper()
	var value any
	if err := json.Unmarshal([]byte(document), &value); err != nil {
		t.Fatalf("%s: %v in %q", name, err, document)
	}
	f.addValue(name+" ", value)
}

func (f facts) addValue(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		f.add("%s is an object", path)
		for key, member := range value {
			f.addValue(path+"."+key, member)
		}
	case []any:
		f.add("%s is a list", path)
		for _, item := range value {
			f.addValue(path+"[]", item)
		}
	case float64:
		f.add("%s is a number", path)
	default:
		f.add("%s is a %T", path, value)
	}
}
