package path

import (
	"hash/crc32"
	"time"

	"ipoibd/internal/wire/mad"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/roce"
)

// Routers choose among equal-cost routes by the UDP source port, so a dead route
// drops everything that one port sends. The sender then rotates to an alternate port.
//
// A control message needs no probe for this. If it is sent twice, either it or its reply
// was lost, so the port rotates. The peer sends its reply twice, and rotates too.
// Nothing resends an IP datagram, so the port for those is checked by probes.
const (
	// resendWindow covers the resends of CM and ARP, but no periodic message.
	resendWindow = 450 * time.Millisecond

	// Two round trips are added to each of these timeouts.
	firstPortTimeout = 200 * time.Millisecond
	nextPortTimeout  = 75 * time.Millisecond
	maxPortProbes    = 12
	// A reply that takes maxPortRTT or longer is probably from a stall, and gives no round trip.
	maxPortRTT = 2 * time.Second
)

// sourcePorts tracks which source port each kind of traffic uses on a path.
type sourcePorts struct {
	out       *output
	rotations [gid.Uses]gid.Rotation
	slots     [mad.QPNSteers]gid.Rotation // as the last connection in each slot left it
	recent    [4]sentMessage

	probes        int // sent by the running check of the datagram port; 0 if there is none
	probeSent     roce.Time
	probeDeadline roce.Time
	nextCheck     roce.Time // the earliest start of another check
}

type sentMessage struct {
	checksum uint32
	at       roce.Time
}

// Header returns the outer header for a kind of traffic. The slot is that of a
// connection, and otherwise 0.
func (p *Path) Header(use gid.Use, slot int) roce.Path {
	use = p.effectiveUse(use)
	rotation := p.ports.rotations[use]
	if use == gid.Connection {
		rotation = p.SlotRotation(slot)
	}
	header := p.local.Header(use, slot, p.key.Remote)
	header.SrcPort = p.local.SourcePort(use, slot, rotation)
	header.Single = p.DropsTrains()
	return header
}

// effectiveUse moves the datagrams of a path that is not live to the silent socket.
func (p *Path) effectiveUse(use gid.Use) gid.Use {
	if use != gid.Connection && p.State() != Live {
		return gid.Silent
	}
	return use
}

// ControlHeader returns the outer header for a CM, ARP or ND message that is about to
// be sent. If the message is a resend, the source port rotates first.
func (p *Path) ControlHeader(now roce.Time, message []byte) roce.Path {
	resend := p.ports.record(now, message)
	if resend {
		p.ports.rotations[p.effectiveUse(gid.Control)]++
	}
	return p.Header(gid.Control, 0)
}

// SlotRotation returns the rotation at which a slot's next connection starts.
func (p *Path) SlotRotation(slot int) gid.Rotation { return p.ports.slots[slot] }

// SetSlotRotation keeps the rotation of a connection that has ended.
func (p *Path) SetSlotRotation(slot int, rotation gid.Rotation) { p.ports.slots[slot] = rotation }

// DatagramRotation returns the rotation of the port for IP datagrams. Paths that
// use the same port return the same value.
func (p *Path) DatagramRotation() gid.Rotation {
	return p.ports.rotations[gid.Datagram] % gid.Rotation(len(p.local.Spares[gid.Datagram])+1)
}

// CheckDatagramPort probes the source port of IP datagrams, and rotates it until
// a probe is answered.
func (p *Path) CheckDatagramPort(now roce.Time) {
	if p.ports.probes == 0 && now >= p.ports.nextCheck && p.State() == Live {
		p.ports.probe(now, firstPortTimeout)
	}
}

// record remembers a control message, and reports whether it is a resend.
func (s *sourcePorts) record(now roce.Time, message []byte) (resend bool) {
	sent := sentMessage{checksum: crc32.ChecksumIEEE(message), at: now}
	oldest := 0
	for i, earlier := range s.recent {
		if earlier.checksum == sent.checksum {
			s.recent[i] = sent
			return now != earlier.at && now.Sub(earlier.at) <= resendWindow+s.out.overloadWait(now)
		}
		if earlier.at < s.recent[oldest].at {
			oldest = i
		}
	}
	s.recent[oldest] = sent
	return false
}

func (s *sourcePorts) probe(now roce.Time, timeout time.Duration) {
	s.probes++
	s.probeSent = now
	s.probeDeadline = s.out.replyDeadline(now, timeout)
	s.out.send(Probe{Kind: PortProbe, Size: portProbeSize})
}

// answered ends the check, and takes the time since the latest probe as the round trip.
// Without a connection, the probes' timeouts have no other measurement to use. If the reply
// is to an earlier probe, the time is too short, and the reply to the latest one corrects it.
func (s *sourcePorts) answered(now roce.Time) {
	// A reply after the end of a check shows that others may still be on their way.
	// The next check waits for them, so that it does not mistake one for its own reply.
	if s.probes == 0 {
		s.nextCheck = s.probeSent.Add(maxPortRTT)
	}
	s.stopCheck()
	if rtt := now.Sub(s.probeSent); rtt < maxPortRTT {
		s.out.rtt = rtt
	}
}

func (s *sourcePorts) stopCheck() { s.probes = 0 }

func (s *sourcePorts) deadline() roce.Time {
	if s.probes == 0 {
		return roce.Never
	}
	return s.probeDeadline
}

func (s *sourcePorts) expireCheck(now roce.Time) {
	s.rotateDatagrams()
	if s.probes < maxPortProbes {
		s.probe(now, nextPortTimeout)
	} else {
		s.stopCheck()
	}
}

func (s *sourcePorts) rotateDatagrams() {
	s.rotations[gid.Datagram]++
	s.out.events.Push(Event{Kind: DatagramPortChanged})
}
