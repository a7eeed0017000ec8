package ipoib

import (
	"testing"
	"time"

	"ipoibd/roce"
)

func TestOnlyARushOfHandshakesHoldsBackQuestions(t *testing.T) {
	var i introductions
	now := roce.Time(time.Hour)
	shake := func(n int, pause time.Duration) bool {
		for range n {
			now = now.Add(pause)
			i.add(now)
		}
		return i.busy()
	}
	if shake(100, lull) || shake(crowd-2, time.Millisecond) {
		t.Error("a few handshakes count as a rush")
	}
	if !shake(1, time.Millisecond) {
		t.Error("a crowd does not")
	}
	if i.advance(now.Add(lull)); i.busy() {
		t.Error("the rush outlasts a lull")
	}
	if shake(int(longestRush/time.Second), time.Second) {
		t.Error("steady renewals hold questions back for ever")
	}
}
