package cm

import (
	"hash/fnv"

	"ipoibd/internal/mad"
	"ipoibd/roce"
)

// send queues m. One that does not fit is as good as lost, which timers mend.
func (e *Engine) send(p *peer, m mad.Message) {
	if e.mads.len() < maxQueuedMADs {
		e.counters.Sent.add(m.Attribute())
		e.mads.push(outgoing{p.id, mad.Encode(m)})
	}
}

// guidOf derives a GUID from an address. It outlives a restart, so that a peer
// can recognise a stale connection.
func guidOf(gid roce.GID) mad.GUID {
	const local, group = 0x02 << 56, 0x01 << 56 // as in an EUI-64
	h := fnv.New64a()
	_, _ = h.Write(gid[:])
	return mad.GUID(h.Sum64()&^group | local)
}

func (e *Engine) private(receiveMTU int) mad.Private {
	return mad.Private{QPN: e.config.QPN, ReceiveMTU: uint32(receiveMTU)}
}

// privateFor adds the extension, unless the peer has shown that it lacks it.
func (e *Engine) privateFor(c *conn) mad.Private {
	private := e.private(c.offeredMTU)
	if c.Extended || c.remoteID == 0 {
		private.Extension = mad.Extension{
			Version: mad.ExtensionVersion,
			Lane:    uint8(c.Lane), Lanes: uint8(e.config.Lanes),
			Final:    c.final,
			Instance: e.config.Instance,
			Window:   uint32(e.config.Window),
		}
	}
	return private
}

func (e *Engine) newREQ(c *conn) *mad.REQ {
	id := c.peer.id
	req := &mad.REQ{
		Header:          c.header(),
		ServiceID:       c.prefix.Service(c.PeerQPN),
		GUID:            guidOf(id.Local),
		QPN:             c.LocalQPN,
		StartingPSN:     c.ReceivePSN,
		Transport:       mad.TransportRC,
		PKey:            e.config.PKey,
		PathMTU:         c.PathMTU,
		RemoteCMTimeout: c.timeout,
		LocalCMTimeout:  c.timeout,
		MaxCMRetries:    c.maxRetries,
		RetryCount:      rcRetries,
		RNRRetryCount:   rcRetries,
		LocalLID:        mad.PermissiveLID,
		RemoteLID:       mad.PermissiveLID,
		LocalGID:        id.Local,
		RemoteGID:       id.Remote,
		Class:           e.config.Class,
		HopLimit:        hopLimit,
		AckTimeout:      ackTimeout,
	}
	e.privateFor(c).Put(req)
	return req
}

func (e *Engine) newREP(c *conn) *mad.REP {
	rep := &mad.REP{
		Header:         c.header(),
		GUID:           guidOf(c.peer.id.Local),
		QPN:            c.LocalQPN,
		StartingPSN:    c.ReceivePSN,
		TargetAckDelay: ackDelay,
		RNRRetryCount:  rcRetries,
	}
	e.privateFor(c).Put(rep)
	return rep
}

func (e *Engine) newDREQ(c *conn) *mad.DREQ {
	dreq := &mad.DREQ{Header: c.header(), RemoteQPN: c.RemoteQPN}
	dreq.TransactionID = e.random.Uint64()
	e.privateFor(c).Put(dreq)
	return dreq
}

func (e *Engine) sendRTU(c *conn) {
	rtu := &mad.RTU{Header: c.header()}
	e.private(c.offeredMTU).Put(rtu)
	e.send(c.peer, rtu)
}

func (e *Engine) sendREJ(p *peer, rej *mad.REJ) {
	e.private(e.config.ReceiveMTU).Put(rej)
	e.counters.RejectsSent.add(rej.Reason)
	e.send(p, rej)
}

func (e *Engine) sendDREP(p *peer, dreq *mad.Header) {
	drep := &mad.DREP{Header: dreq.Reply()}
	e.private(e.config.ReceiveMTU).Put(drep)
	e.send(p, drep)
}
