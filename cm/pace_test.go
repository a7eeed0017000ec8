package cm

import (
	"testing"
	"time"

	"ipoibd/roce"
)

func TestResendsSlowDownOnlyWhileEveryAnswerIsSlow(t *testing.T) {
	const agreed, slow = 268 * time.Millisecond, 400 * time.Millisecond
	var p pace
	now := roce.Time(time.Minute)
	want := func(why string, d time.Duration) {
		t.Helper()
		if got := p.patience(now, agreed); got != d {
			t.Errorf("%s: waits %v, want %v", why, got, d)
		}
	}
	for range len(p.waits) {
		want("before enough slow answers", agreed)
		p.answered(now, now.Add(-slow))
	}
	want("after them", 3*slow)
	now = now.Add(paceMemory + 1)
	want("much later", agreed)
	for range len(p.waits) {
		p.answered(now, now.Add(-10*slow))
	}
	want("after very slow ones", maxPatience)
	p.answered(now, now)
	want("after a quick one", agreed)
}
