//go:build !amd64 || purego

package roce

func (r register) packet(b []byte) register { return r.packetPortable(b) }
