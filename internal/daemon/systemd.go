package daemon

import (
	"fmt"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
)

// maxRefresh is how long the supervisor may be at one task before it counts as stuck.
const maxRefresh = 10 * time.Second

func reloadingMessage() string { return sd.SdNotifyReloading + "\n" + sd.SdNotifyMonotonicUsec() }

// watchdogTicks returns when to feed systemd's watchdog: never, if there is none.
func watchdogTicks() (ticks <-chan time.Time, stop func()) {
	timeout, err := sd.SdWatchdogEnabled(false)
	if err != nil || timeout == 0 {
		return nil, func() {}
	}
	ticker := time.NewTicker(timeout / 3)
	return ticker.C, ticker.Stop
}

// health returns nil if every loop of the daemon turns. Any goroutine may call it.
func (d *daemon) health() error {
	if d.busy.exceeds(maxRefresh) {
		return fmt.Errorf("the control loop has not turned for %v", maxRefresh)
	}
	return d.plane.health()
}

func (d *daemon) feedWatchdog() {
	if err := d.health(); err != nil {
		d.Log.Error("not feeding the watchdog", zap.Error(err))
		return
	}
	d.systemd.Send(sd.SdNotifyWatchdog)
}
