package rc

// Counters count what QPs have done. They are plain integers: read them on the
// goroutine that drives the QPs.
type Counters struct {
	// Messages that were transmitted for the first time, and received whole.
	MessagesSent     uint64 `json:"messages_sent"`
	MessagesReceived uint64 `json:"messages_received"`

	// Loss and its repair.
	DuplicateRequests    uint64 `json:"duplicate_requests"` // packets that had arrived before
	OutOfSequence        uint64 `json:"out_of_sequence"`    // packets that arrived ahead of their turn
	SequenceNAKsSent     uint64 `json:"sequence_naks_sent"`
	SequenceNAKsReceived uint64 `json:"sequence_naks_received"` // a NIC's packet_seq_err
	RNRNAKsSent          uint64 `json:"rnr_naks_sent"`
	RNRNAKsReceived      uint64 `json:"rnr_naks_received"`
	AckTimeouts          uint64 `json:"ack_timeouts"`
	Retransmitted        uint64 `json:"retransmitted"` // packets

	// DCQCN.
	ECNMarked   uint64 `json:"ecn_marked"` // data packets that arrived with CE
	CNPsSent    uint64 `json:"cnps_sent"`
	CNPsHandled uint64 `json:"cnps_handled"`

	// Messages that were marked or dropped. A packet that [QP.Receive] refuses is
	// for its caller to count.
	MarkedQueueDelay  uint64 `json:"marked_queue_delay"`  // queued too long, and marked
	DroppedQueueDelay uint64 `json:"dropped_queue_delay"` // queued too long
	DroppedQueueFull  uint64 `json:"dropped_queue_full"`  // the send queue had no room
	DroppedClosed     uint64 `json:"dropped_closed"`      // unacknowledged at Close, or sent after it
	DroppedNoBuffer   uint64 `json:"dropped_no_buffer"`   // received, but with no buffer to keep it
}

// Add adds o to c.
func (c *Counters) Add(o *Counters) {
	c.MessagesSent += o.MessagesSent
	c.MessagesReceived += o.MessagesReceived
	c.DuplicateRequests += o.DuplicateRequests
	c.OutOfSequence += o.OutOfSequence
	c.SequenceNAKsSent += o.SequenceNAKsSent
	c.SequenceNAKsReceived += o.SequenceNAKsReceived
	c.RNRNAKsSent += o.RNRNAKsSent
	c.RNRNAKsReceived += o.RNRNAKsReceived
	c.AckTimeouts += o.AckTimeouts
	c.Retransmitted += o.Retransmitted
	c.ECNMarked += o.ECNMarked
	c.CNPsSent += o.CNPsSent
	c.CNPsHandled += o.CNPsHandled
	c.MarkedQueueDelay += o.MarkedQueueDelay
	c.DroppedQueueDelay += o.DroppedQueueDelay
	c.DroppedQueueFull += o.DroppedQueueFull
	c.DroppedClosed += o.DroppedClosed
	c.DroppedNoBuffer += o.DroppedNoBuffer
}
