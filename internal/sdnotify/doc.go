// Package sdnotify tells systemd of the daemon's state without waiting for it.
// The notification socket holds only a few datagrams, and then blocks its writers.
//
// It imports nothing else of ipoibd.
package sdnotify
