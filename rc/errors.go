package rc

import "errors"

// Why [QP.Receive] refuses a packet, besides [roce.ErrPKey].
var (
	// ErrClosed means that the QP has failed or was closed.
	ErrClosed = errors.New("rc: queue pair is closed")
	// ErrOpcode means another service's packet, or a response to no request.
	ErrOpcode = errors.New("rc: unexpected opcode")
	// ErrSequence means a packet ahead of its turn that was not kept.
	ErrSequence = errors.New("rc: packet out of sequence")
	// ErrNotReady means that no buffer was free. The peer gets an RNR NAK.
	ErrNotReady = errors.New("rc: no receive buffer")
	// ErrBadAck means an acknowledgement of something that was never sent.
	ErrBadAck = errors.New("rc: invalid acknowledgement")
)

// Why a QP fails; see [QP.Err]. Receive returns the first two as well.
var (
	ErrInvalidRequest = errors.New("rc: peer sent an unsupported or malformed request")
	ErrTooLong        = errors.New("rc: peer sent a message longer than agreed")
	ErrRemote         = errors.New("rc: peer refused a request")
	ErrRetries        = errors.New("rc: peer stopped acknowledging")
	ErrRNRRetries     = errors.New("rc: peer stayed without receive buffers")
)
