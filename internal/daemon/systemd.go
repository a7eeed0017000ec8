package daemon

import (
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
)

// notify tells systemd of a change of state, if it started us and is listening.
func (d *daemon) notify(state string) {
	if _, err := sd.SdNotify(false, state); err != nil {
		d.Log.Warn("could not notify systemd", zap.Error(err))
	}
}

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

// feedWatchdog vouches for the supervisor, which calls it, and for every worker.
func (d *daemon) feedWatchdog() {
	if err := d.plane.health(); err != nil {
		d.Log.Error("not feeding the watchdog", zap.Error(err))
		return
	}
	d.notify(sd.SdNotifyWatchdog)
}
