package roce

import "encoding/binary"

// Series is a part of a train that has only SEND Middle packets of one message, which
// differ in nothing but their PSN and payload. Nearly all packets of a long message
// are of this kind, and handling them together takes far less time than one by one.
type Series struct {
	Count                 int
	packets, payloads     []byte // the payloads are joined, and in clear text
	packetLen, payloadLen int
}

func (s *Series) packet(i int) []byte { return s.packets[i*s.packetLen:][:s.packetLen] }

// At returns a packet's BTH, what lies between that and its ICRC, and its part of the payloads.
func (s *Series) At(i int) (header, body, payload []byte) {
	packet := s.packet(i)
	return packet[:bthLen], packet[bthLen : len(packet)-icrcLen], s.payloads[i*s.payloadLen:][:s.payloadLen]
}

// AddSeries appends to the last train the packets that follow p, a full SEND Middle
// without AckReq that has just been added for path. Each has p's header with the next
// PSN, and takes as many bytes from payloads as p has. It returns how many it has added.
func (b *Batch) AddSeries(path *Path, p *Packet, payloads []byte) int {
	seal := b.Overhead(path)
	n := p.Len() + seal
	if !b.joins(path, n) || b.outer.len != n {
		return 0
	}
	t := &b.trains[len(b.trains)-1]
	s := Series{packets: b.buf[len(b.buf):cap(b.buf)], payloads: payloads, packetLen: n, payloadLen: len(p.Payload)}
	s.Count = min(len(payloads)/s.payloadLen, len(s.packets)/n, (maxTrainLen-len(t.Data))/n, maxTrainPackets-b.packets)
	cipher, canSeal := b.cipher.(SeriesCipher)
	// Only Seal may decide that a packet goes in clear text in spite of a cipher.
	if s.Count == 0 || b.cipher != nil && (!canSeal || seal == 0) {
		return 0
	}

	withoutPayload := *p
	withoutPayload.Payload = nil
	var bth [bthLen]byte
	withoutPayload.encode(bth[:])
	for i := range s.Count {
		header, body, payload := s.At(i)
		*(*[bthLen]byte)(header) = bth
		binary.BigEndian.PutUint32(header[8:], uint32(p.PSN.Add(i+1)))
		if cipher == nil {
			copy(body, payload)
		}
	}
	if cipher != nil {
		sealed := cipher.SealSeries(*path, s)
		if !sealed {
			return 0
		}
	}
	for i := range s.Count {
		b.outer.putICRC(s.packet(i), uint8(b.packets+i))
	}

	b.buf = b.buf[:len(b.buf)+s.Count*n]
	t.Data = t.Data[:len(t.Data)+s.Count*n]
	b.count += s.Count
	b.packets += s.Count
	b.open = b.packets < maxTrainPackets
	return s.Count
}

// ReadSeries reads the packets that follow p, a SEND Middle that Next has just
// returned. It takes those that have p's header and length, the next PSN and the next
// IPv4 ID, and joins their payloads in dst. It returns their number, and leaves
// any other packet to Next. It may overwrite all of dst.
func (r *Reader) ReadSeries(p *Packet, dst []byte) int {
	cipher, canOpen := r.cipher.(SeriesCipher)
	padded := len(p.Payload)%4 != 0
	if len(p.Payload) == 0 || padded || p.Sealed && !canOpen {
		return 0
	}
	be := binary.BigEndian
	previous := r.train.Data[len(r.train.Data)-len(r.rest)-r.len:]
	beforePSN := be.Uint64(previous)
	flags := be.Uint32(previous[8:]) &^ mask24
	s := Series{packets: r.rest, payloads: dst, packetLen: r.len, payloadLen: len(p.Payload)}
	limit := min(len(dst)/s.payloadLen, len(r.rest)/r.len, batchedIDs-1-int(r.id))
	for ; s.Count < limit; s.Count++ {
		packet := s.packet(s.Count)
		end := len(packet) - icrcLen
		follows := be.Uint64(packet) == beforePSN && be.Uint32(packet[8:]) == flags|uint32(p.PSN.Add(s.Count+1))
		if !follows || r.outer.icrc(packet[:end], r.guess+uint8(s.Count)) != binary.LittleEndian.Uint32(packet[end:]) {
			break
		}
		if !p.Sealed {
			_, body, payload := s.At(s.Count)
			copy(payload, body)
		}
	}
	if p.Sealed && s.Count > 0 {
		s.Count = cipher.OpenSeries(r.train.Path, s)
	}

	r.rest = r.rest[s.Count*r.len:]
	r.left -= s.Count
	r.guess += uint8(s.Count)
	if r.outer.ipv4 {
		r.id += uint16(s.Count)
	}
	return s.Count
}
