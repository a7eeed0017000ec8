package ipoib

import (
	"time"

	"ipoibd/cm"
	"ipoibd/roce"
)

// A foreign peer may go on sending by a connection that ended when this host
// restarted, and has to be told. An ipoibd learns it from our greeting.

// disownInterval bounds how often one peer's orphans stop the workers.
const disownInterval = 250 * time.Millisecond

// noteOrphan takes a packet for a queue pair that does not exist.
func (w *Worker) noteOrphan(now roce.Time, path *roce.Path, p *roce.Packet) {
	e := w.device.gids[path.Index]
	if !p.AckReq || e == nil || path.Dst != e.gid() {
		return
	}
	key := cm.Peer{Index: e.Index, Local: e.gid(), Remote: path.Src}
	for _, i := range e.Links {
		l := w.device.links[i]
		if !l.running() || !p.PKey.Matches(l.config.PKey) || !l.admits(e, path.Src) {
			continue
		}
		if peer := l.peers[key]; peer == nil || !peer.greets() && now >= peer.nextDisown {
			w.setAside(chore{kind: choreOrphan, link: l, from: key, packet: roce.Packet{DestQPN: p.DestQPN}})
		}
	}
}

func (l *link) disown(now roce.Time, from cm.Peer, qpn roce.QPN) {
	if p := l.peerFor(now, from); p != nil && now >= p.nextDisown {
		p.nextDisown = now.Add(disownInterval)
		l.cm.Disown(now, from, qpn)
		l.serveCM(now)
	}
}
