package roce

import (
	"math"
	"time"
)

// Time is an instant on a monotonic clock, in nanoseconds from an origin of
// the caller's choice. It is never negative. Protocol code takes it as an
// argument and reads no clock.
type Time int64

// Never is the deadline of a timer that is not running.
const Never Time = math.MaxInt64

// Add returns the instant d after t.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns the time from u to t.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }
