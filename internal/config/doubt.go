package config

import (
	"fmt"
	"iter"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// maxWarnings keeps a long list with one mistake throughout from filling the log.
const maxWarnings = 10

// typed holds the values in force as they were written, by key, for the checks
// that a parsed value has lost the evidence for.
type typed map[string][]value

func (t typed) note(key string, values []value) {
	if doubts[key] != nil || key == "key_file" || key == "encryption" {
		t[key] = append(t[key], values...)
	}
}

// words yields each item of a key's values, and where it stands.
func (t typed) words(key string) iter.Seq2[string, origin] {
	return func(yield func(string, origin) bool) {
		for _, v := range t[key] {
			for word := range strings.FieldsFuncSeq(v.text, isSeparator) {
				if !yield(word, v.origin) {
					return
				}
			}
		}
	}
}

// checkPorts refuses an address that is written with another port than the one in use.
func (t typed) checkPorts(port uint16) error {
	for _, key := range []string{"bind", "peers"} {
		for word, at := range t.words(key) {
			if host, written := cutPort(word); written != "" && written != plain(port) {
				return at.errorf("%s has another port, but every host uses port %d; write %s, or set port on all of them", quote(word), port, quote(host))
			}
		}
	}
	return nil
}

// doubts returns a warning for each value that is valid, and probably a mistake.
func (t typed) doubts() (warnings []string) {
	for _, key := range slices.Sorted(maps.Keys(doubts)) {
		for word, at := range t.words(key) {
			doubt := doubts[key](word)
			if doubt == "" {
				continue
			}
			if len(warnings) == maxWarnings {
				return append(warnings, "there are more doubtful values; mend these to see them")
			}
			if w := at.errorf("%s %s", quote(word), doubt).Error(); !slices.Contains(warnings, w) {
				warnings = append(warnings, w)
			}
		}
	}
	return warnings
}

// doubts has, for some keys, what to say of a valid word, or "" if it is beyond doubt.
var doubts = map[string]func(word string) string{
	"addresses": doubtAddress, "allow": doubtAllow, "bind": doubtBind, "peers": doubtPeer, "pkey": doubtPKey,
	"max_rate": doubtRate, "min_rate": doubtRate, "additive_increase": doubtRate, "hyper_increase": doubtRate,
}

var (
	shortDecimal = regexp.MustCompile(`^\+?([0-9]{2,4})$`)
	addressRange = regexp.MustCompile(`^[0-9]+(\.[0-9]+){3}-[0-9.]+$`)
	// nearAddress is an IPv4 address with a letter in it, or as one hexadecimal number.
	nearAddress = regexp.MustCompile(`(?i)^([0-9]+(\.[0-9]+){2}\.([0-9]\w*|\w)|[0-9lio]+(\.[0-9lio]+){3}|0x[0-9a-f]+)$`)
	keyword     = regexp.MustCompile(`(?i)^(auto|any|all|none|null|off|default)$`)
	tcBytes     = regexp.MustCompile(`^[0-9.]*[kmgt]?bps$`)
)

func isNearAddress(s string) bool { return nearAddress.MatchString(s) && !addressLike.MatchString(s) }

func doubtPKey(word string) string {
	m := shortDecimal.FindStringSubmatch(word)
	if m == nil {
		return ""
	}
	n, _ := strconv.Atoi(m[1])
	return fmt.Sprintf("is taken as decimal, but P_Keys are usually hexadecimal; write 0x%s, or %#04x to keep it as it is", m[1], n)
}

func doubtPeer(word string) string {
	host, port := cutPort(word)
	switch {
	case addressRange.MatchString(host):
		return "is taken as a host name, not as a range; list each address, or let the subnet in with allow"
	case isNearAddress(host):
		return "is taken as a host name, but looks like a mistyped address"
	case keyword.MatchString(host):
		return "is taken as a host name; to find peers by multicast, leave peers out and set bind"
	case port == "" && strings.HasSuffix(word, ":"+plain(DefaultPort)):
		return fmt.Sprintf("is taken as an address that ends in %d; if that is the port, leave it out", DefaultPort)
	}
	return ""
}

func doubtBind(word string) string {
	switch {
	case isNearAddress(word):
		return "is taken as a device name, but looks like a mistyped address"
	case keyword.MatchString(word):
		return "is taken as a device name; to go by the route to the first peer, leave bind out"
	}
	return ""
}

func doubtAddress(word string) string {
	p, _ := parsePrefix(word)
	switch {
	case p.IsSingleIP():
		return "has no other host in its subnet, so only routes reach any; write the subnet's length, such as /24 or /64"
	case p.Addr().Is4() && isSubnet(p):
		return fmt.Sprintf("is the subnet's own address; write this host's, such as %s/%d", p.Addr().Next(), p.Bits())
	}
	return ""
}

func doubtAllow(word string) string {
	if p, err := parsePrefix(word); err == nil && p != p.Masked() {
		return fmt.Sprintf("lets in all of %s; write that, or %s for the one host", p.Masked(), p.Addr())
	}
	return ""
}

func doubtRate(word string) string {
	if tcBytes.MatchString(word) {
		return "is taken as bits per second, though tc would read bytes; write bit in place of bps"
	}
	return ""
}
