// Package path follows one pair of a local and a remote underlay address:
// whether the far end answers, how large a packet gets there, whether trains do,
// and from which source ports.
//
// A [Path] learns these by asking questions, but does not know what a question
// looks like. After any call that takes the time, drain [Path.NextEvent], and
// call [Path.Advance] when [Path.Deadline] comes.
//
// The package knows nothing of IP packets or connections. It may import roce,
// cm, qpn, and its siblings gid, fifo and timer.
package path
