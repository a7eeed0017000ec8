// Package neigh finds which host has an overlay address, and tells the others
// about ours. A TUN does no address resolution, so it speaks ARP and neighbour
// discovery itself.
//
// A [Resolver] serves one link. After any call that takes the time, drain
// [Resolver.NextEvent], and call [Resolver.Advance] when [Resolver.Deadline] comes.
//
// The package knows nothing of connections or paths: a host is a number to it.
// It may import roce, frame, limit, and its siblings drop, fifo and timer.
package neigh
