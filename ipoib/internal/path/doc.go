// Package path follows one pair of a local and a remote underlay address:
// whether the far end answers, and how large a packet gets there.
//
// A [Path] learns both by asking questions, but does not know what a question
// looks like. After any call that takes the time, drain [Path.NextEvent], and
// call [Path.Advance] when [Path.Deadline] comes.
//
// The package knows nothing of IP packets or connections. It may import roce,
// cm, and its siblings gid, fifo and timer.
package path
