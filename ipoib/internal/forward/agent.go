package forward

import (
	"errors"

	"ipoibd/internal/secure"
	"ipoibd/roce"
)

// An Agent shares QP1 with the links, and reports whether it has taken a datagram.
type Agent func(now roce.Time, path *roce.Path, p *roce.Packet, admitted bool) bool

// OnMAD sets the agent.
func (w *Worker) OnMAD(agent Agent) { w.agent = agent }

func (w *Worker) diverted(now roce.Time, a *arrival) bool {
	return w.agent != nil && a.packet.DestQPN == roce.QP1 && w.agent(now, &a.header, &a.packet, w.admits(&a.header))
}

// divertedClear offers the agent, and nobody else, a train's nth packet, which
// could not be read. Hosts without the key answer our pings in clear text, and the
// ping command has no key either. Only a source with a session counts as let in.
func (w *Worker) divertedClear(now roce.Time, t *roce.Train, n int, err error) bool {
	if w.agent == nil || !errors.Is(err, secure.ErrClearText) {
		return false
	}
	a := &w.arrival
	if w.clear.Path, w.clear.Data = t.Path, t.Data[n*t.Segment:]; t.Segment > 0 {
		w.clear.Data = w.clear.Data[:min(t.Segment, len(w.clear.Data))]
	}
	var plain roce.Reader
	plain.Reset(&w.clear)
	taken := plain.Next(&a.packet) == nil && a.packet.DestQPN == roce.QP1 &&
		w.agent(now, &a.header, &a.packet, w.admits(&a.header) && w.gate.HasSession(&a.header))
	w.clear.Data = nil
	return taken
}
