// Package probe tests another host's IPoIB connected-mode stack from the wire.
//
// It plays a plain RFC 4755 peer by script: one goroutine sends a packet, waits
// for what the rules demand, and judges it. Where a check needs it to, it
// breaks the rules itself. The checks and their order are in checks.go.
//
// The package shares the wire codecs with the daemon (roce, internal/mad,
// internal/frame and internal/checksum) and its sockets (internal/underlay). It
// must not import cm, rc or ipoib, whose mistakes it exists to find.
package probe
