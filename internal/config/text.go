package config

import "strings"

// Commands that load no configuration read their arguments with these, so that
// a value is spelt the same everywhere.

// ParseDSCP reads a DSCP as the key dscp does.
func ParseDSCP(s string) (DSCP, error) { return parseDSCP(strings.TrimSpace(s)) }

// ParsePeer reads a host as the key peers does.
func ParsePeer(s string) (Peer, error) { return parsePeer(strings.TrimSpace(s)) }

// ParseBind reads a local address or device as the key bind does.
func ParseBind(s string) (Bind, error) { return parseBind(strings.TrimSpace(s)) }
