package doctor

import (
	"fmt"
	"slices"
	"time"

	"ipoibd/ipoib"
)

// dropFixes has the reasons for drops that an operator can do something about,
// and that no peer's state shows.
var dropFixes = map[string]string{
	"socket_full":      "raise net.core.rmem_max, or give the daemon more CPU",
	"underlay_stalled": "the underlay device takes no packets: look for pause frames (ethtool -S) and a slow qdisc (tc -s qdisc)",
	"underlay_error":   "a firewall on this host probably refuses the daemon's packets: let its UDP port out",
}

// WatchTime returns how far apart the snapshots for [Trends] must be. A silent peer
// is sent one packet in 5 s, so it takes that long to see that this host drops it.
func WatchTime(daemons []ipoib.Status) time.Duration {
	for _, d := range daemons {
		for n := range d.Interfaces {
			i := &d.Interfaces[n]
			dropped := slices.ContainsFunc(i.Counters.Drops, func(d ipoib.Drop) bool { return d.Packets > 0 && dropFixes[d.Reason] != "" })
			if dropped && !slices.ContainsFunc(i.Peers, func(p ipoib.PeerStatus) bool { return p.Reachable }) {
				return 6 * time.Second
			}
		}
	}
	return 500 * time.Millisecond
}

// Trends returns what has gone wrong between two snapshots of one daemon.
func Trends(before, after ipoib.Status) (findings []Finding) {
	for n := range min(len(before.Interfaces), len(after.Interfaces)) {
		l := link{InterfaceStatus: &after.Interfaces[n]}
		was, is := &before.Interfaces[n].Counters, &l.Counters
		if is.Port.PacketsTransmitted < was.Port.PacketsTransmitted || len(is.Drops) != len(was.Drops) {
			continue // another daemon has taken its place
		}
		const fewest, mostPercent = 10, 2
		sent, resent := is.Port.PacketsTransmitted-was.Port.PacketsTransmitted, is.RC.Retransmitted-was.RC.Retransmitted
		if resent >= fewest && 100*resent > mostPercent*sent {
			l.report(Warn, fmt.Sprintf("the underlay loses packets: %d of the last %d were resends", resent, sent), "check the error counters of NICs and switches")
		}
		for i, d := range is.Drops {
			if fix := dropFixes[d.Reason]; fix != "" && d.Packets > was.Drops[i].Packets {
				l.report(Warn, "packets are being dropped as "+d.Reason, fix)
			}
		}
		findings = append(findings, l.findings...)
	}
	return findings
}
