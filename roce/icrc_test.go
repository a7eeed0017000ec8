package roce

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestPacketCRCAgreesWithTheStandardLibrary(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	buf := make([]byte, maxPacketLen+8)
	for n := bthLen; n <= maxPacketLen; n += 4 {
		_, _ = random.Read(buf)
		b, start := buf[n%7:][:n], register(random.Uint64())
		masked := bytes.Clone(b)
		masked[4] = 0xff
		want := ^register(crc32.Update(^uint32(start), crc32.IEEETable, masked))
		if got := start.packet(b); got != want {
			t.Fatalf("%d bytes: CRC %#x, want %#x", n, got, want)
		}
		if got := start.packetPortable(b); got != want {
			t.Fatalf("%d bytes: portable CRC %#x, want %#x", n, got, want)
		}
	}
}

func BenchmarkPacketCRC(b *testing.B) {
	packet := make([]byte, bthLen+1024)
	for name, crc := range map[string]func(register, []byte) register{
		"wide": register.packet, "portable": register.packetPortable,
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(packet)))
			for b.Loop() {
				crc(0, packet)
			}
		})
	}
}
