package metrics

import (
	"net/netip"

	"ipoibd/ipoib"
	"ipoibd/rc"
)

var (
	peerUp          = newPeerFamily("up", "1 if the peer was heard from in the last 15 seconds.")
	peerListed      = newPeerFamily("listed", "1 if the configuration names the peer.")
	peerConnections = newPeerFamily("connections", "Established connections to the peer.")
	peerMTU         = newPeerFamily("mtu_bytes", "Largest IP packet that the peer can be sent.")
	peerPathMTU     = newPeerFamily("path_mtu_bytes", "Largest payload of one RoCEv2 packet to the peer.")
	peerRTT         = newPeerFamily("rtt_seconds", "Longest smoothed round trip of a connection to the peer; 0 until measured.")
	peerRate        = newPeerFamily("rate_limit_bytes_per_second", "Lowest rate limit on a connection to the peer; 0 if none is limited.")
	peerQueued      = newPeerFamily("queued_bytes", "Bytes that wait to be sent to the peer.")
)

func newPeerFamily(name, help string) family {
	return newFamily("peer_"+name, help, "device", "peer")
}

// A peerSummary folds together all paths and connections to one remote address.
type peerSummary struct {
	listed      bool
	best        *ipoib.PeerStatus // the path that the MTUs are taken from
	connections int
	queued      int
	rtt         float64
	rate        rc.Rate
}

func (p *peerSummary) add(path *ipoib.PeerStatus) {
	p.listed = p.listed || path.Listed
	if p.best == nil || liveliness(path) > liveliness(p.best) {
		p.best = path
	}
	for _, c := range path.Connections {
		if c.State != "established" {
			continue
		}
		p.connections++
		p.queued += c.QueuedBytes
		p.rtt = max(p.rtt, c.RTTSeconds)
		if c.Rate != 0 && (p.rate == 0 || c.Rate < p.rate) {
			p.rate = c.Rate
		}
	}
}

// liveliness ranks a path that is up over any other, and then one in use.
func liveliness(path *ipoib.PeerStatus) float64 {
	return 2*truth(path.Up) + truth(len(path.Connections) > 0)
}

func (s scrape) peers(device string, paths []ipoib.PeerStatus) {
	// A status has an entry for each local address that talks to a peer, and
	// two samples with the same labels would fail the scrape.
	summaries := map[netip.Addr]*peerSummary{}
	for i := range paths {
		path := &paths[i]
		if !path.Listed && path.LinkAddr == "" && len(path.Connections) == 0 {
			continue // A source that has not said who it is gets no series.
		}
		if summaries[path.Address] == nil {
			summaries[path.Address] = &peerSummary{}
		}
		summaries[path.Address].add(path)
	}
	for address, p := range summaries {
		peer := address.String()
		s.put(peerUp, truth(p.best.Up), device, peer)
		s.put(peerListed, truth(p.listed), device, peer)
		s.put(peerConnections, float64(p.connections), device, peer)
		s.put(peerMTU, float64(p.best.MTU), device, peer)
		s.put(peerPathMTU, float64(p.best.PathMTU), device, peer)
		s.put(peerRTT, p.rtt, device, peer)
		s.put(peerRate, float64(p.rate)/8, device, peer)
		s.put(peerQueued, float64(p.queued), device, peer)
	}
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
