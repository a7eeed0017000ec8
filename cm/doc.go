// Package cm opens and closes IPoIB connections with the messages of the
// InfiniBand communication manager (CM). It decides when to dial and whom to
// accept, and makes both ends agree on the same connections when messages cross,
// repeat or are lost. It never sees the data on a connection.
//
// An [Engine] serves one IPoIB link. It does no I/O, reads no clock, and is
// deterministic for a given seed. After any call that takes the time, drain
// [Engine.NextEvent] and then [Engine.NextMAD]. Call [Engine.Advance] at
// [Engine.Deadline].
//
// These terms are used throughout:
//
//   - The extension is what ipoibd adds to RFC 4755's private data. Only two
//     peers that both have it keep several connections between them.
//   - A slot is the number of one of those parallel connections.
//   - A crossing happens when both ends send a REQ for the same slot at once.
//
// The Engine finds the peer in its peerTable, and passes the work to the dialer
// (the active side of the handshake) or the listener (the passive side). Both
// change connections through the state machine in machine.go.
//
// Of this module the package imports only roce, mad, fifo, limit and overload.
package cm
