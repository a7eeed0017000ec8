package member

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"
)

const (
	lookupTimeout   = 5 * time.Second
	parallelLookups = 16
)

// A Directory is what is known of some names. It does not change once made.
type Directory map[string]Entry

// An Entry is what is known of one name.
type Entry struct {
	// Addresses are those that another host could have, sorted. They outlast an
	// outage of DNS, but not its word that they are gone.
	Addresses []netip.Addr
	// Err is why the latest look-up found nothing.
	Err error

	fullName   string // under which DNS gave the addresses, if it did
	configured bool   // resolv.conf could be read at the time
}

// Resolve looks each name up once. It falls back on last, which may be nil, for
// those that DNS fails to answer.
func Resolve(ctx context.Context, names []string, last Directory) Directory {
	entries := make([]Entry, len(names))
	running := make(chan struct{}, parallelLookups)
	var lookups sync.WaitGroup
	for i, name := range names {
		running <- struct{}{}
		lookups.Go(func() {
			entries[i] = last[name].refresh(ctx, name)
			<-running
		})
	}
	lookups.Wait()
	next := make(Directory, len(names))
	for i, name := range names {
		next[name] = entries[i]
	}
	return next
}

// refresh returns the entry that follows e.
//
// The result of a search cannot be trusted to take an address away. Go asks for
// two IP versions in each search domain, and reports just one outcome. If the
// question that matters fails, that outcome may be another question's "no such
// host", or its addresses. So a loss is confirmed by the question that matters.
func (e Entry) refresh(ctx context.Context, name string) Entry {
	found, asked, err := search(ctx, "ip", name)
	_, unreadable := os.ReadFile("/etc/resolv.conf")
	next := Entry{Addresses: ofOtherHosts(found), Err: err, configured: unreadable == nil}
	if err == nil && len(asked) > 0 {
		next.fullName = asked[len(asked)-1]
	}
	lost := slices.ContainsFunc(e.Addresses, func(a netip.Addr) bool { return !slices.Contains(next.Addresses, a) })
	switch {
	case !lost:
		return next
	case len(asked) > 0 && e.configured && unreadable != nil: // Go has guessed at a server
		return e.kept(unreadable)
	case err == nil && !slices.Contains(asked, e.fullName): // the hosts file or an earlier domain has it
		return next
	case e.fullName != "":
		return e.confirm(ctx, next)
	case isNotFound(err): // it has left the hosts file
		return next
	}
	return e.kept(err)
}

// confirm asks for e's full name, one IP version at a time, so that each outcome
// is that of one question. It returns next only if the name is gone.
func (e Entry) confirm(ctx context.Context, next Entry) Entry {
	var all []netip.Addr
	for _, version := range []struct {
		network string
		has     func(netip.Addr) bool
	}{{"ip4", netip.Addr.Is4}, {"ip6", netip.Addr.Is6}} {
		found, _, err := search(ctx, version.network, e.fullName)
		if err != nil && !isNotFound(err) && slices.ContainsFunc(e.Addresses, version.has) {
			return e.kept(err)
		}
		all = append(all, found...)
	}
	if len(all) == 0 {
		return next
	}
	e.Addresses, e.Err = ofOtherHosts(all), nil
	return e
}

func (e Entry) kept(despite error) Entry {
	e.Err = despite
	return e
}

func isNotFound(err error) bool {
	dns, ok := errors.AsType[*net.DNSError](err)
	return ok && dns.IsNotFound
}

// ofOtherHosts keeps the addresses that another host could have, in a fixed
// order. A host's own name often stands for a loopback address.
func ofOtherHosts(found []netip.Addr) (addresses []netip.Addr) {
	for _, a := range found {
		if a.IsGlobalUnicast() || a.IsLinkLocalUnicast() {
			addresses = append(addresses, a)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}
