// Package underlay owns the UDP sockets that carry RoCEv2, and finds the host's
// addresses that they are bound to.
//
// A [Host] is a snapshot of those addresses. An [Endpoint] is the sockets of
// one of them, that is, of one GID. A [Sender] and a [Receiver] hold the
// buffers with which one goroutine moves trains through any endpoint; they
// neither block nor allocate. Nothing here needs privilege, though socket
// buffers are larger with it.
//
// Functions that open sockets or read the host act on the calling thread's
// network namespace.
//
// Of this module the package imports only roce and internal/netwatch.
package underlay
