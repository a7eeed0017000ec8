package forward

import "ipoibd/roce"

// An Agent shares QP1 with the links, and reports whether it has taken a datagram.
type Agent func(now roce.Time, path *roce.Path, p *roce.Packet, admitted bool) bool

// OnMAD sets the agent.
func (w *Worker) OnMAD(agent Agent) { w.agent = agent }

func (w *Worker) diverted(now roce.Time, a *arrival) bool {
	return w.agent != nil && a.packet.DestQPN == roce.QP1 && w.agent(now, &a.header, &a.packet, w.admits(&a.header))
}
