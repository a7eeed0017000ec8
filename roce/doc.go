// Package roce is RoCEv2 on the wire: the transport headers, the ICRC, and the
// values that the layers above share.
//
// Packets travel in trains, the unit of UDP segmentation and receive offload.
// A [Batch] builds trains for sending and a [Reader] takes a received one
// apart. Neither allocates per packet, and no input makes them panic.
//
// The package does no I/O and imports nothing else of ipoibd.
package roce
