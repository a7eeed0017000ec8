package ipoib

import (
	"time"

	"ipoibd/cm"
	"ipoibd/internal/wire/frame"
	"ipoibd/ipoib/internal/forward"
	"ipoibd/ipoib/internal/host"
	"ipoibd/ipoib/internal/neigh"
	"ipoibd/rc"
	"ipoibd/roce"
)

// Rebuilding the broadcast recipients takes time for each path, and many hosts may come
// or go at once. So with more than fewPaths, each rebuild is followed by a pause of
// pausePerPath for each path.
const (
	fewPaths     = 64
	pausePerPath = 20 * time.Microsecond
)

// dispatch ends every operation on a link. It acts on the events of the host table
// and of the neighbour resolver.
func (l *link) dispatch(now roce.Time) {
	if l.hosts.RecipientsStale() && now >= l.nextRecipients {
		l.updateRecipients(now)
	}
	l.drainHosts(now)
	l.drainNeighbors(now)
	l.drainHosts(now) // the resolver may have had hosts solicited
}

func (l *link) drainHosts(now roce.Time) {
	for e, ok := l.hosts.NextEvent(); ok; e, ok = l.hosts.NextEvent() {
		l.handleHostEvent(now, &e)
	}
}

func (l *link) updateRecipients(now roce.Time) {
	ofPackets, ofControl := l.hosts.Recipients()
	l.plane.SetRecipients(l.index, ofPackets)
	l.sender.recipients = ofControl
	l.neighbors.SetBroadcastCopies(ofControl.Copies())
	if paths := l.hosts.Paths(); paths > fewPaths {
		l.nextRecipients = now.Add(time.Duration(paths) * pausePerPath)
	}
}

func (l *link) handleHostEvent(now roce.Time, e *host.Event) {
	switch e.Kind {
	case host.SendMAD:
		l.events.traceMAD(madSent, e.Key.Remote, e.MAD, nil)
		l.sender.sendMAD(e.To, e.MAD)
	case host.SendProbe:
		l.sender.sendPathProbe(e.To, e.IP, e.PathMTU)
	case host.SendTrainProbe:
		l.sender.sendTrainProbe(e.To, e.IP, e.PathMTU)
	case host.SendGroupHello:
		l.sender.scheduleGroupHello(now)
	case host.BroadcastRequest:
		l.sender.broadcastRequest(e.IP)
	case host.OpenConn:
		l.plane.Open(l.index, e.Conn.Forward, l.connConfig(e.Conn))
	case host.SetSingle:
		l.plane.SetSingle(e.Conn.Forward, e.To.Header.Single)
	case host.CloseConn:
		if e.ResendUnacked {
			l.plane.ReturnUnacked(e.Conn.Forward)
		}
		l.plane.Close(e.Conn.Forward)
	case host.SetRoute:
		l.plane.SetRoute(l.index, e.Host, new(e.Route))
	case host.Removed:
		// The workers must lose the host's neighbours before they lose the host.
		l.neighbors.Reassign(neigh.HostID(e.Host), neigh.HostID(e.MergedInto))
		l.drainNeighbors(now)
		l.plane.RemoveHost(l.index, e.Host)
	case host.RemoteRemoved:
		l.overload.Forget(e.Key.Remote)
		l.plane.RemovePeer(l.index, e.Key.Remote)
	case host.PathUp:
		l.neighbors.ExtendProbing(now)
		l.events.reportHostEvent(e)
	default:
		l.events.reportHostEvent(e)
	}
}

func (l *link) connConfig(c *host.Conn) *forward.ConnConfig {
	// Both ends use the smaller of their two windows. A window of 0 is no limit.
	window := min(l.device.Window, c.Window)
	if window == 0 {
		window = max(l.device.Window, c.Window)
	}
	return &forward.ConnConfig{
		MTU:      c.MTU - frame.HeaderLen,
		Offload:  c.Features.Has(cm.FeatureOffload),
		Slot:     c.Slot,
		Activity: &c.Activity,
		RC: rc.Config{
			Path:       c.Header,
			PKey:       l.config.PKey,
			LocalQPN:   c.LocalQPN,
			RemoteQPN:  c.RemoteQPN,
			SendPSN:    c.SendPSN,
			ReceivePSN: c.ReceivePSN,
			PathMTU:    c.PathMTU,
			MaxReceive: l.mtu + frame.HeaderLen,
			AckTimeout: c.AckTimeout,
			Retries:    c.Retries,
			RNRRetries: c.RNRRetries,
			Selective:  c.Extended,
			Interleave: c.Features.Has(cm.FeatureInterleave),
			Unordered:  c.Features.Has(cm.FeatureUnordered),
			Credits:    c.Features.Has(cm.FeatureCredits),
			NeverRNR:   c.Linux || c.RNRRetries == 0,
			Window:     window,
		},
	}
}

func (l *link) drainNeighbors(now roce.Time) {
	for e, ok := l.neighbors.NextEvent(); ok; e, ok = l.neighbors.NextEvent() {
		l.handleNeighborEvent(now, &e)
	}
}

func (l *link) handleNeighborEvent(now roce.Time, e *neigh.Event) {
	contact, known := l.hosts.Contact(host.ID(e.Host))
	peer := contact.Addr.GID
	switch e.Kind {
	case neigh.SendRequest:
		if known {
			l.sender.sendRequest(contact.To, e.IP)
		} else if e.Host == 0 && !l.burst.active(now) {
			l.sender.broadcastRequest(e.IP)
		}
	case neigh.SendProbe:
		if known {
			l.sender.sendAddressProbe(contact.To, e.IP)
		} else {
			l.sender.broadcastAddressProbe(e.IP)
		}
	case neigh.SendAnnouncement:
		l.sender.broadcastAnnouncement(e.IP)
	case neigh.Solicit:
		l.hosts.Solicit(host.ID(e.Host), e.IP, e.Retry)
	case neigh.Found:
		l.plane.SetNeighbor(l.index, e.IP, forward.HostID(e.Host), e.Answered, e.Answered.Add(neigh.Fresh))
		if e.Moved {
			l.events.trace(peer, Event{Kind: neighborChanged, Address: e.IP, Detail: "found"})
		}
	case neigh.Unreachable:
		l.plane.RemoveNeighbor(l.index, e.IP, true)
		l.events.trace(peer, Event{Kind: neighborChanged, Address: e.IP, Detail: "nobody answers"})
	case neigh.Forgotten:
		l.plane.RemoveNeighbor(l.index, e.IP, false)
		l.events.trace(peer, Event{Kind: neighborChanged, Address: e.IP, Detail: "forgotten"})
	case neigh.Duplicate:
		l.events.report(peer, Event{Kind: DuplicateAddress, Address: e.IP})
	case neigh.Defended:
		l.events.report(peer, Event{Kind: DuplicateAddress, Address: e.IP, Cause: errAddressDefended})
	case neigh.Blocked:
		l.events.report(peer, Event{Kind: DuplicateAddress, Address: e.IP, Cause: errAddressBlocked})
	}
}
