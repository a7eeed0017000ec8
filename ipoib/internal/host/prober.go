package host

import (
	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

// prober sends a path's probes in a form that the host answers. A hello needs no
// overlay address and gets the most informative reply, but only an ipoibd answers it.
// Any other stack is sent an ARP or ND request for an address that it has used.
type prober struct {
	identity *identity
	out      *output
}

// needsRequest reports whether the host is to be probed by ARP or ND.
func (r prober) needsRequest() bool {
	return !r.identity.isIpoibd() && len(r.identity.recentIPs) > 0
}

// send sends a probe that p has asked for.
func (r prober) send(view *gid.View, p *path.Path, probe path.Probe) {
	fromDatagramPort := probe.Kind == path.Keepalive || probe.Kind == path.PortProbe
	switch {
	case probe.Kind == path.TrainProbe:
		r.sendInTrain(p, probe.Size)
	case probe.Kind == path.KeepaliveRetry, probe.Kind == path.OverloadRetry && !r.identity.isIpoibd():
		r.sendEveryForm(view, p)
	case fromDatagramPort && r.identity.isIpoibd() && p.State() == path.Live:
		r.out.emit(p, Event{Kind: SendProbe, To: r.identity.target(p, gid.Datagram), PathMTU: probe.Size})
	case probe.Kind == path.Keepalive:
		r.sendPadded(view, p, 0) // only an ipoibd's reply states the length
	default:
		r.sendPadded(view, p, probe.Size)
	}
}

// sendPadded sends a probe of at least size bytes from the control port.
func (r prober) sendPadded(view *gid.View, p *path.Path, size roce.PathMTU) {
	up := p.State() != path.Down
	to := r.identity.target(p, gid.Control)
	if r.needsRequest() {
		r.out.emit(p, Event{Kind: SendProbe, To: to, IP: r.identity.recentIPs[0], PathMTU: size})
		if up {
			return
		}
		// The host may come back as an ipoibd, so it is sent a hello too.
	}
	remote := p.Key().Remote
	switch {
	case up && r.identity.qpn != 0:
		r.out.emit(p, Event{Kind: SendProbe, To: to, PathMTU: size})
	case view.Listed(remote) && view.ReachesByGroup(p.Local(), remote):
		// The host's QPN is unknown or may have changed, and Linux's rxe accepts the
		// multicast QPN only at a group address.
		r.out.emit(p, Event{Kind: SendGroupHello})
	default:
		r.out.emit(p, Event{Kind: SendProbe, To: targetAt(p, gid.Control, roce.MulticastQPN)})
	}
}

// sendEveryForm is for when a missing reply has consequences. The host may have given
// up its latest address, or another stack may have taken an ipoibd's place.
func (r prober) sendEveryForm(view *gid.View, p *path.Path) {
	if !r.needsRequest() {
		r.sendPadded(view, p, 0)
	}
	for _, ip := range r.identity.recentIPs {
		r.out.emit(p, Event{Kind: SendProbe, To: r.identity.target(p, gid.Control), IP: ip})
	}
}

func (r prober) sendInTrain(p *path.Path, size roce.PathMTU) {
	e := Event{Kind: SendTrainProbe, To: r.identity.target(p, gid.Control), PathMTU: size}
	e.To.Header.Single = false
	if r.needsRequest() {
		e.IP = r.identity.recentIPs[0]
	}
	r.out.emit(p, e)
}
