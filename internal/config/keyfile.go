package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"ipoibd/internal/secure"
)

// Encryption says whom a daemon talks to.
type Encryption string

// The kinds of [Encryption].
const (
	EncryptionOff Encryption = "off"
	Prefer        Encryption = "prefer" // also to hosts without a key
	Require       Encryption = "require"
)

// maxKeyFile leaves room for comments, and stops a wrong path such as /dev/zero.
const maxKeyFile = 64 << 10

func parseEncryption(s string) (Encryption, error) {
	switch e := Encryption(strings.ToLower(s)); e {
	case EncryptionOff, Prefer, Require:
		return e, nil
	case auto:
		return "", nil
	}
	if isKey(s) {
		return "", errKeyInPlace
	}
	return "", fmt.Errorf("%s is not require, prefer or off", quote(s))
}

var errKeyInPlace = errors.New("this is a key, and a key belongs in a file; save it, and give the path as --key-file or key_file")

// isKey keeps a key that was pasted in the wrong place out of messages.
func isKey(s string) bool {
	if _, err := secure.ParseKeys([]byte(s)); err != nil {
		return false
	}
	_, err := os.Lstat(s) // a path can be 43 letters of base64 too
	return err != nil
}

const noKeyFile = "none"

// parseKeyFile refuses an empty path: an unset variable must not mean clear text.
func parseKeyFile(s string) (string, error) {
	switch {
	case s == "":
		return "", errors.New("is empty; give the path of a file that ipoibd genkey wrote, or none")
	case s == noKeyFile:
		return "", nil
	case isKey(s):
		return "", errKeyInPlace
	}
	return s, nil
}

// Policy returns what the keys and the mode come to. It means nothing without keys.
func (c Config) Policy() secure.Policy {
	return secure.Policy{Keys: c.Keys, Prefer: c.Encryption == Prefer}
}

// loadKeys reads the key file, if encryption is on.
func (c *Config) loadKeys(written typed) error {
	switch {
	case c.Encryption == EncryptionOff, c.Encryption == "" && c.KeyFile == "":
		return nil
	case c.KeyFile == "":
		return written["encryption"][0].errorf("%s needs a key; make one with ipoibd genkey, and give its path as --key-file or key_file", c.Encryption)
	}
	path := locate(c.KeyFile, written["key_file"][0].file)
	keys, exposed, err := readKeys(path)
	if err != nil {
		return origin{file: path}.errorf("%w", err)
	}
	if c.Keys = keys; exposed {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s: other users can read or change this key file; chmod 600 it, or 640 in the group %s", path, serviceGroup))
	}
	return nil
}

// locate looks for a relative path among systemd's credentials, and then beside
// the configuration file that names it, if one does.
func locate(path, namedIn string) string {
	if filepath.IsAbs(path) {
		return path
	}
	if dir := os.Getenv("CREDENTIALS_DIRECTORY"); dir != "" {
		if _, err := os.Stat(filepath.Join(dir, path)); err == nil {
			return filepath.Join(dir, path)
		}
	}
	return filepath.Join(filepath.Dir(namedIn), path)
}

// readKeys also reports whether other users can get at the file.
func readKeys(path string) (keys []secure.Key, exposed bool, err error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // or a pipe without a writer would hang a reload
	if err != nil {
		return nil, false, keyFileError(err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxKeyFile+1))
	defer clear(text)
	if err != nil {
		return nil, false, keyFileError(err)
	}
	if len(text) > maxKeyFile {
		return nil, false, errors.New("is too large for a key file; check the path")
	}
	info, err := f.Stat()
	if err != nil {
		return nil, false, keyFileError(err)
	}
	if len(text) == 0 && info.Mode()&fs.ModeNamedPipe != 0 {
		return nil, false, errors.New("is a pipe that nothing writes to; to reload, keep the key in a file")
	}
	if keys, err = secure.ParseKeys(text); err != nil {
		return nil, false, err
	}
	owner := info.Sys().(*syscall.Stat_t)
	group, err := user.LookupGroupId(strconv.Itoa(int(owner.Gid)))
	if err != nil {
		group = new(user.Group)
	}
	return keys, isExposed(info.Mode(), int(owner.Uid) == os.Geteuid(), group.Name), nil
}

// serviceGroup is the group that the packaged unit runs in.
const serviceGroup = "ipoibd"

// isExposed lets a group read another user's file, since that is how we can.
// A systemd credential is such a file: its ACL shows as the group's bits.
// The service's group may read ours too, for root checks the service's files.
func isExposed(mode fs.FileMode, ours bool, group string) bool {
	others := fs.FileMode(0o026)
	if ours && group != serviceGroup {
		others |= 0o040
	}
	return mode&others != 0
}

func keyFileError(err error) error {
	cause := errors.Unwrap(err) // without the path, which the caller adds
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("the key file cannot be read: %w; give it to uid %d", cause, os.Geteuid())
	}
	return fmt.Errorf("the key file cannot be read: %w; make one with ipoibd genkey, and copy it to each host", cause)
}
