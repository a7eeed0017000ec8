package ipoib

import (
	"time"

	"ipoibd/internal/frame"
	"ipoibd/rc"
	"ipoibd/roce"
)

// The control plane's way out, for every packet that Worker.Send cannot put
// straight on a connection.

// ICMP errors per second, and in a burst.
const (
	icmpRate  = 1000
	icmpBurst = 256
)

// outbound is a frame header and a valid IP packet. Its bytes are borrowed:
// whoever keeps them makes a copy.
type outbound struct {
	data []byte
	flow flow
}

func (m outbound) packet() []byte { return m.data[frame.HeaderLen:] }

func (m outbound) ip() frame.IP {
	ip, _ := frame.ParseIP(m.packet()) // Worker.Send has checked it
	return ip
}

// copyTo returns nil if the pool is exhausted.
func (m outbound) copyTo(pool *rc.Pool) *rc.Message {
	kept := clone(pool, m.data)
	if kept != nil {
		kept.Flow = uint32(m.flow)
	}
	return kept
}

func clone(pool *rc.Pool, b []byte) *rc.Message {
	m := pool.Get(len(b))
	if m != nil {
		copy(m.Data, b)
	}
	return m
}

func (l *link) output(now roce.Time, m outbound) {
	if !l.running() {
		l.drop(dropNoGID)
	} else if hop, unicast := l.routes.nextHop(m.ip().Dst); unicast {
		l.sendVia(now, hop, m)
	} else {
		l.broadcast(now, m)
	}
}

// send sends m by a connection or as a datagram, or holds it until there is a connection.
func (p *peer) send(now roce.Time, m outbound) {
	l := p.link
	if p.handover != nil {
		l.hold(now, &p.held, m)
		return
	}
	if c := p.slots[m.flow.slot()].conn(); c != nil {
		l.fit(now, m, c.mtu(), func(m outbound) {
			if kept := m.copyTo(c.worker.pool); kept != nil {
				c.send(now, kept)
			} else {
				l.drop(dropOutputFull)
			}
		})
		return
	}
	if p.wantsConnection() {
		l.cm.Connect(now, p.key, p.qpn, p.pathMTU())
		p.giveUp = now.Add(idleLimit)
		if !p.refused {
			l.hold(now, &p.held, m)
			l.wakeAbout(now.Add(connectTimeout))
			return
		}
	}
	l.fit(now, m, p.datagramMTU(), func(m outbound) {
		if len(m.data) > ethernetPathMTU {
			p.survey(now)
		}
		l.post(p.datagram(p.qpn), m.data)
	})
}

// fit hands m to emit in packets of at most mtu bytes, or else tells its sender the MTU.
func (l *link) fit(now roce.Time, m outbound, mtu int, emit func(outbound)) {
	if len(m.packet()) <= mtu {
		emit(m)
		return
	}
	ip, told := m.ip(), mtu
	if ip.Type == frame.TypeIPv6 {
		// IPv6 ignores a smaller MTU, and leaves it to the link to fragment what lies between.
		told = max(mtu, frame.MinIPv6MTU)
	}
	if ip.Len <= told || ip.Type == frame.TypeIPv4 && !ip.DontFragment {
		l.split(m, mtu, emit)
		return
	}
	l.drop(DropTooBig)
	if l.mayAnswer(now, &ip, m) {
		l.deliver(frame.AppendTooBig(frame.AppendHeader(nil, ip.Type), &ip, m.packet(), told))
	}
}

func (l *link) split(m outbound, mtu int, emit func(outbound)) {
	ip := m.ip()
	f, ok := frame.Fragment(&ip, m.packet(), mtu, l.device.random.Uint32())
	if !ok {
		l.drop(DropTooBig)
		return
	}
	for f.More() {
		l.fragment = f.Append(frame.AppendHeader(l.fragment[:0], ip.Type))
		emit(outbound{data: l.fragment, flow: m.flow})
	}
}

func (l *link) unreachable(now roce.Time, m outbound) {
	l.drop(dropUnresolved)
	if ip := m.ip(); l.mayAnswer(now, &ip, m) {
		l.deliver(frame.AppendUnreachable(frame.AppendHeader(nil, ip.Type), &ip, m.packet()))
	}
}

func (l *link) mayAnswer(now roce.Time, ip *frame.IP, m outbound) bool {
	return frame.MayAnswer(ip, m.packet()) && l.icmpLimit.AllowN(time.Unix(0, int64(now)), 1)
}
