package transport

import (
	"cmp"
	"encoding/binary"
	"io"
	"time"

	"ipoibd/internal/wire/checksum"
	"ipoibd/roce"
)

const ipv4Len, udpLen, protoUDP = 20, 8, 17

var be = binary.BigEndian

// These two headers are the whole pcap format. They are not taken from gopacket, which
// would bring its protocol decoders into every daemon's memory.
type (
	pcapFileHeader struct {
		Magic                      uint32
		VersionMajor, VersionMinor uint16
		_                          [8]byte
		SnapLen, LinkType          uint32
	}
	pcapRecordHeader struct {
		Seconds, Nanoseconds     uint32
		CapturedLen, OriginalLen uint32
	}
)

const (
	pcapMagicNanoseconds = 0xa1b23c4d
	linkTypeRawIP        = 101
)

// capture writes packets as a pcap file. A UDP socket shows no headers, so they
// are rebuilt, with the IPv4 ID under which the ICRC is right.
type capture struct {
	w      io.Writer
	origin time.Time // the wall time at which the network's clock read zero
	err    error
}

func (c *capture) start(w io.Writer, now roce.Time) {
	if w != nil {
		c.w = w
		c.origin = time.Now().Add(-time.Duration(now))
		header := pcapFileHeader{Magic: pcapMagicNanoseconds, VersionMajor: 2, VersionMinor: 4, SnapLen: 1 << 17, LinkType: linkTypeRawIP}
		c.err = binary.Write(w, binary.LittleEndian, header)
	}
}

// add records a train of one packet.
func (c *capture) add(now roce.Time, t roce.Train) {
	if c.w == nil || c.err != nil {
		return
	}
	var r roce.Reader
	r.Reset(&t)
	_ = r.Next(new(roce.Packet)) // An invalid packet is recorded too, with IPv4 ID 0.
	grh := r.GRH()
	header, addresses := grh[:], grh[8:]
	if t.Path.Src.Is4() {
		header, addresses = grh[len(grh)-ipv4Len:], grh[len(grh)-8:]
	}

	n := udpLen + len(t.Data)
	b := be.AppendUint16(be.AppendUint16(header, t.Path.SrcPort), t.Path.DstPort)
	b = append(be.AppendUint32(b, uint32(n)<<16), t.Data...)
	udp := b[len(header):]
	sum := ^checksum.Sum(udp, checksum.Pseudo(addresses, protoUDP, n))
	be.PutUint16(udp[6:], cmp.Or(sum, 0xffff))
	c.err = writeRecord(c.w, c.origin.Add(time.Duration(now)), b)
}

func writeRecord(w io.Writer, at time.Time, packet []byte) error {
	size := uint32(len(packet))
	header := pcapRecordHeader{Seconds: uint32(at.Unix()), Nanoseconds: uint32(at.Nanosecond()), CapturedLen: size, OriginalLen: size}
	if err := binary.Write(w, binary.LittleEndian, header); err != nil {
		return err
	}
	_, err := w.Write(packet)
	return err
}
