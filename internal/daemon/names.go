package daemon

import (
	"context"
	"time"

	"go.uber.org/zap"

	"ipoibd/internal/member"
)

// maxFirstLookup bounds how long names may delay the start, or a reload.
const maxFirstLookup = time.Second

// awaitNames gives the resolver a moment for its first round.
func (d *daemon) awaitNames(ctx context.Context) {
	select {
	case names := <-d.resolver.Rounds():
		d.learn(names)
	case <-time.After(maxFirstLookup):
	case <-ctx.Done():
	}
}

// learn records a round of look-ups, and logs what is new in it.
func (d *daemon) learn(names member.Directory) {
	for _, c := range names.Since(d.names) {
		name := zap.String("name", c.Name)
		switch c.Kind {
		case member.Resolved:
			d.Log.Info("peer's name resolved", name, zap.Stringers("addresses", c.Addresses))
		case member.Failing:
			d.Log.Warn("cannot resolve a peer's name; will keep trying", name, zap.Error(c.Err))
		case member.Gone:
			d.Log.Warn("a peer's name no longer exists; dropping the peer until it does", name, zap.Error(c.Err))
		}
	}
	d.names = names
}
