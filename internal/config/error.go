package config

import (
	"fmt"
	"strings"

	"ipoibd/internal/secure"
)

// Error describes an invalid setting in one line: where it was written, why it
// is wrong and how to correct it.
type Error struct {
	File  string // empty if the command line is at fault
	Line  int    // 0 if the file as a whole is at fault
	Key   string // the file's key, or the flag with its dashes
	Cause error
}

func (e *Error) Error() string {
	var b strings.Builder
	if e.File != "" {
		b.WriteString(e.File + ": ")
	}
	if e.Line > 0 {
		fmt.Fprintf(&b, "line %d: ", e.Line)
	}
	if e.Key != "" {
		b.WriteString(e.Key + ": ")
	}
	return secure.HideKeys(b.String() + e.Cause.Error())
}

func (e *Error) Unwrap() error { return e.Cause }

// A ReferencedFileError says that a configuration is valid, but that a key file or a
// hosts file that it names cannot be loaded. A daemon that fails on it must still
// install leak protection.
type ReferencedFileError struct {
	Config Config // complete, except for what those files hold
	err    error
}

func (e *ReferencedFileError) Error() string { return e.err.Error() }

func (e *ReferencedFileError) Unwrap() error { return e.err }

// origin is the place where a value was written.
type origin struct {
	file string
	line int
	key  string
}

func (o origin) errorf(format string, args ...any) error {
	return &Error{File: o.file, Line: o.line, Key: o.key, Cause: fmt.Errorf(format, args...)}
}

// quote formats an operator's text for an error. It hides keys, escapes control
// characters and shortens the text, so that the error stays one short line.
func quote(s string) string {
	const most = 64
	s = secure.HideKeys(s)
	if len(s) > most {
		return fmt.Sprintf("%.*q...", most, s)
	}
	return fmt.Sprintf("%q", s)
}
