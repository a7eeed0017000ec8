package config

// Switch is a setting that is on, off, or left to its default. The zero value
// means the default.
type Switch string

// The explicit values of a [Switch].
const (
	On  Switch = "true"
	Off Switch = "false"
)

func parseSwitch(s string) (Switch, error) {
	on, err := parseBool(s)
	if on {
		return On, err
	}
	return Off, err
}

// ProtectsFromLeaks reports whether interface i has leak protection. By default
// it is on if encryption is required, even if the keys could not be read.
func (c Config) ProtectsFromLeaks(i *Interface) bool {
	if i.LeakProtection != "" {
		return i.LeakProtection == On
	}
	return c.Encryption == Require || c.Encryption == "" && c.namesKey()
}
