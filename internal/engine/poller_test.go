package engine

import (
	"testing"
	"time"
)

func TestPollerLingersOnlyWhileBusy(t *testing.T) {
	p, err := newPoller(true)
	must(t, err)
	defer p.close()
	for deadline := time.Now().Add(patience); p.streak < busyAfter; {
		if time.Now().After(deadline) {
			t.Fatal("constant input did not make the poller busy")
		}
		p.wake()
		p.wait(patience)
	}
	for began := time.Now(); p.streak != 0; p.wait(patience) { // a signal may cut a wait short
		if time.Since(began) > patience/2 {
			t.Fatal("the poller stayed busy without input")
		}
	}
}
