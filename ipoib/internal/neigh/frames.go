package neigh

import (
	"net/netip"

	"ipoibd/internal/wire/frame"
	"ipoibd/roce"
)

// The functions in this file return whole frames. A reply is always sent as a
// datagram, even if the request came by a connection (RFC 4755, section 7).

// Announcement returns a frame that tells every host that ip is at self.
func (r *Resolver) Announcement(self frame.LinkAddr, ip netip.Addr) []byte {
	if ip.Is4() {
		arp := frame.ARP{Op: frame.ARPRequest, SenderLink: self, SenderIP: ip, TargetIP: ip}
		return arp.Frame()
	}
	nd := frame.ND{Advertisement: true, Router: r.router, Override: true, Src: ip, Dst: frame.AllNodes, Target: ip, Link: self}
	return nd.Frame()
}

// Probe returns a frame that asks who else has ip, and changes no neighbour table
// (RFC 5227, section 2.1.1; RFC 4862, section 5.4).
//
// A host with no IPv4 address sends its ordinary ARP requests in the same form. The
// hello, which other stacks take for padding, marks the frame as a real probe.
func Probe(self frame.LinkAddr, hello frame.Hello, ip netip.Addr) []byte {
	if ip.Is4() {
		arp := frame.ARP{Op: frame.ARPRequest, SenderLink: self, TargetIP: ip, Hello: hello}
		return arp.Frame()
	}
	nd := frame.ND{Src: netip.IPv6Unspecified(), Dst: frame.SolicitedNode(ip), Target: ip}
	return nd.Frame()
}

// Request returns a frame that asks who has ip. Unicast says that it goes to one host.
func (r *Resolver) Request(self frame.LinkAddr, ip netip.Addr, unicast bool) []byte {
	if ip.Is4() {
		arp := frame.ARP{Op: frame.ARPRequest, SenderLink: self, SenderIP: r.SourceFor(ip), TargetIP: ip}
		return arp.Frame()
	}
	nd := frame.ND{Src: r.ndSource(ip), Dst: frame.SolicitedNode(ip), Target: ip, Link: self}
	if unicast {
		nd.Dst = ip
	}
	return nd.Frame()
}

// ndSource is [Resolver.SourceFor] for ND, in which only a probe may come from ::. An interface
// with no IPv6 address still solicits, because an IPv4 route may have an IPv6 gateway.
func (r *Resolver) ndSource(target netip.Addr) netip.Addr {
	source := r.SourceFor(target)
	if source.IsUnspecified() {
		return r.own.linkLocal
	}
	return source
}

// SourceFor returns the address of this host that suits target, or the unspecified one.
func (r *Resolver) SourceFor(target netip.Addr) netip.Addr { return r.own.sourceFor(target) }

// ReceiveARP handles an ARP packet of any operation. It returns the reply to a request
// for one of the interface's addresses, or nil.
func (r *Resolver) ReceiveARP(now roce.Time, from *Sender, arp *frame.ARP) []byte {
	if arp.Op != frame.ARPRequest {
		r.learn(now, from, arp.SenderIP, arp.Op == frame.ARPReply && r.own.usable(arp.TargetIP))
		return nil
	}
	answer := r.own.usable(arp.TargetIP)
	r.learn(now, from, arp.SenderIP, answer)
	if arp.SenderIP.IsUnspecified() {
		holds := r.own.receiveProbe(now, arp.TargetIP, from)
		if holds && arp.Hello != (frame.Hello{}) {
			r.own.reportProbe(now, arp.TargetIP, from)
		}
		answer = holds
	}
	if !answer {
		return nil
	}
	return ARPReply(from.Self, arp.TargetIP, arp.SenderLink, arp.SenderIP)
}

// ARPReply returns a frame that tells the sender of a request that ip is at self.
func ARPReply(self frame.LinkAddr, ip netip.Addr, senderLink frame.LinkAddr, sender netip.Addr) []byte {
	reply := frame.ARP{Op: frame.ARPReply, SenderLink: self, SenderIP: ip, TargetLink: senderLink, TargetIP: sender}
	return reply.Frame()
}

// ProxyAdvertisement returns the reply to a solicitation for an anycast or proxied address.
// It lacks the Override flag, so it does not displace another holder (RFC 4861, section 7.2.4).
func (r *Resolver) ProxyAdvertisement(self frame.LinkAddr, ip, sender netip.Addr, router bool) []byte {
	reply := frame.ND{Advertisement: true, Router: router, Solicited: true, Src: r.ndSource(sender), Dst: sender, Target: ip, Link: self}
	if sender.IsUnspecified() {
		reply.Solicited = false
		reply.Dst = frame.AllNodes
	}
	return reply.Frame()
}

// ReceiveND handles a neighbour solicitation or advertisement. It returns the reply, or nil.
func (r *Resolver) ReceiveND(now roce.Time, from *Sender, nd *frame.ND) []byte {
	if nd.Advertisement {
		if r.acceptsAdvertisement(from, nd) {
			r.learn(now, from, nd.Target, false)
		}
		return nil
	}

	reply := frame.ND{Advertisement: true, Router: r.router, Override: true, Src: nd.Target, Target: nd.Target, Link: from.Self}
	if nd.Src.IsUnspecified() {
		if !r.own.receiveProbe(now, nd.Target, from) {
			return nil
		}
		r.own.reportProbe(now, nd.Target, from)
		// The reply is addressed to all nodes, but is sent only to the host that probed.
		reply.Dst = frame.AllNodes
		return reply.Frame()
	}

	if !r.own.usable(nd.Target) {
		return nil
	}
	if nd.Link != (frame.LinkAddr{}) {
		r.learn(now, from, nd.Src, true)
	}
	reply.Solicited = true
	reply.Dst = nd.Src
	return reply.Frame()
}

// acceptsAdvertisement reports whether an advertisement counts as a claim to its
// target (RFC 4861, section 7.2.5).
func (r *Resolver) acceptsAdvertisement(from *Sender, nd *frame.ND) bool {
	known := r.table.byIP[nd.Target]
	switch {
	case r.own.byIP[nd.Target] != nil:
		return true
	case known != nil && known.host == from.Host:
		return true
	case nd.Link == frame.LinkAddr{}:
		return false
	default:
		return nd.Override || known == nil || known.state == overheard || known.state == resolving
	}
}

// ReceiveListed handles an address that a host lists in its hello.
func (r *Resolver) ReceiveListed(now roce.Time, from *Sender, ip netip.Addr) {
	r.learn(now, from, ip, false)
}

// learn handles a host's claim to ip, in whatever kind of frame it came.
func (r *Resolver) learn(now roce.Time, from *Sender, ip netip.Addr, addressedToUs bool) {
	if ip.IsUnspecified() || ip.IsMulticast() {
		return
	}
	ours := r.own.receiveClaim(now, ip, from)
	if ours {
		return
	}
	fitted := r.table.learn(now, ip, from.Host, addressedToUs)
	if !fitted {
		r.refused++
	}
}
