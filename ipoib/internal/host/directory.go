package host

import (
	"slices"
	"time"

	"ipoibd/cm"
	"ipoibd/internal/sched/fifo"
	"ipoibd/internal/sched/overload"
	"ipoibd/internal/wire/frame"
	"ipoibd/ipoib/internal/gid"
	"ipoibd/ipoib/internal/path"
	"ipoibd/roce"
)

const (
	// maxPaths bounds the paths to hosts that are not listed.
	maxPaths = 4096
	// maxPathsPerHost is far more than NICs and addresses call for. Further paths count as other hosts.
	maxPathsPerHost = 64
	// forgetAfter is how long a silent path is kept, unless it is permanent.
	forgetAfter = 10 * time.Minute
)

// directory knows which paths belong to which host.
//
// A path to an unknown remote address starts as a host of its own. When its hello shows
// that it is a known host, the two are merged. When a remote address contradicts its
// host's identity, its paths are split off again. Neither happens to a named member: see
// members.go.
type directory struct {
	engine   *cm.Engine
	out      *tableOutput
	lastID   ID
	census   path.Census
	overload *overload.Detector

	list       []*host // in the order of creation; it may still hold some that have been removed
	byID       map[ID]*host
	byKey      map[roce.GIDPair]*host
	byRemote   map[roce.GID]*host
	byInstance map[uint32]*host
	byMember   map[string]*host
	// changed holds the hosts that may have changed since they last published their routes.
	changed fifo.Queue[*host]
}

func newDirectory(engine *cm.Engine, detector *overload.Detector, out *tableOutput) directory {
	return directory{
		engine:     engine,
		out:        out,
		overload:   detector,
		byID:       map[ID]*host{},
		byKey:      map[roce.GIDPair]*host{},
		byRemote:   map[roce.GID]*host{},
		byInstance: map[uint32]*host{},
		byMember:   map[string]*host{},
	}
}

func (d *directory) markChanged(h *host) {
	if !h.queued {
		h.queued = true
		d.changed.Push(h)
	}
}

// edit returns a path and its host, and marks the host as changed. Both are nil if
// the path is unknown.
func (d *directory) edit(key roce.GIDPair) (*host, *path.Path) {
	h := d.byKey[key]
	if h == nil {
		return nil, nil
	}
	d.markChanged(h)
	return h, h.paths.find(key)
}

// editOrAdd is edit, but first adds an unknown path if the view allows it and there is room.
func (d *directory) editOrAdd(now roce.Time, view *gid.View, key roce.GIDPair) (*host, *path.Path) {
	if d.byKey[key] == nil && view.Carries(key) && (!d.full() || view.Listed(key.Remote)) {
		d.addPath(d.hostFor(view, key.Remote), path.New(now, view.Entry(key.Index), key.Remote, &d.census, d.overload))
	}
	return d.edit(key)
}

// recount updates the census after h's paths or their states may have changed.
func (d *directory) recount(h *host) {
	var part path.Census
	for _, p := range h.paths.all {
		if p.State() == path.Down {
			part.DownPaths++
		} else {
			part.UpHosts = 1
		}
	}
	d.census.Replace(h.counted, part)
	h.counted = part
}

func (d *directory) full() bool { return len(d.byKey) >= maxPaths }

func (d *directory) addHost() *host {
	d.lastID++
	for d.lastID == 0 || d.byID[d.lastID] != nil {
		d.lastID++
	}
	h := newHost(d.lastID, d.engine, d.out)
	d.byID[h.id] = h
	d.list = append(d.list, h)
	return h
}

func (d *directory) addPath(h *host, p *path.Path) {
	h.paths.add(p)
	d.byKey[p.Key()] = h
	d.byRemote[p.Key().Remote] = h
}

// movePaths moves some paths, with their connections, from one host to another.
func (d *directory) movePaths(from, to *host, paths []*path.Path) {
	for _, p := range paths {
		to.conns = slices.AppendSeq(to.conns, from.conns.on(p))
		from.conns = slices.DeleteFunc(from.conns, func(c *Conn) bool { return c.Key == p.Key() })
		from.paths.remove(p)
		d.addPath(to, p)
	}
	d.markChanged(from)
	d.markChanged(to)
}

// merge moves all of h's paths to another host, which inherits its neighbours.
func (d *directory) merge(h, into *host) {
	h.mergedInto = into.id
	d.movePaths(h, into, slices.Clone(h.paths.all))
}

// split is for a remote address that has contradicted the identity of its host h. It
// returns a host that has only the paths to that address. The address may now belong to
// another machine, so h's other addresses stay with h until they too are heard from.
func (d *directory) split(h *host, remote roce.GID) *host {
	paths := slices.DeleteFunc(slices.Clone(h.paths.all), func(p *path.Path) bool { return p.Key().Remote != remote })
	if len(paths) == len(h.paths.all) {
		return h
	}
	separate := d.addHost()
	separate.identity.stack = h.identity.stack
	d.movePaths(h, separate, paths)
	return separate
}

// receiveLinkAddr handles a link address that came by p, and returns p's host afterwards.
func (d *directory) receiveLinkAddr(now roce.Time, h *host, p *path.Path, a frame.LinkAddr) *host {
	if h.member == "" && h.identity.contradictsLinkAddr(a) {
		h = d.split(h, p.Key().Remote)
	}
	h.receiveLinkAddr(now, a)
	return h
}

// receiveHello handles a hello that came by p, and returns p's host afterwards.
func (d *directory) receiveHello(now roce.Time, h *host, p *path.Path, hello frame.Hello) *host {
	if h.member != "" {
		if h.identity.contradictsHello(hello) {
			h.paths.activate(now, p) // it has restarted, and may have lost its other paths
		}
		h.receiveHello(now, p, hello)
		return h
	}
	if h.identity.contradictsHello(hello) {
		h = d.split(h, p.Key().Remote)
	}
	h.receiveHello(now, p, hello)

	known := d.byInstance[hello.Instance]
	if known == nil || known.identity.instance != hello.Instance {
		d.index(h)
		return h
	}
	if known == h || !known.identity.sameHost(&h.identity) || len(known.paths.all)+len(h.paths.all) > maxPathsPerHost {
		return h
	}
	d.merge(h, known)
	known.out.emit(p, Event{Kind: PathChanged, Detail: "leads to the same host as " + known.paths.active.Key().Remote.String()})
	return known
}

// index puts h in byInstance under its present instance number, and no other.
func (d *directory) index(h *host) {
	d.unindex(h)
	h.indexedAs = h.identity.instance
	if h.identity.isIpoibd() {
		d.byInstance[h.indexedAs] = h
	}
}

func (d *directory) unindex(h *host) {
	if d.byInstance[h.indexedAs] == h {
		delete(d.byInstance, h.indexedAs)
	}
}

// expired reports whether p has been silent for too long to keep.
func (d *directory) expired(now roce.Time, view *gid.View, p *path.Path) bool {
	limit := forgetAfter
	if d.full() {
		limit = path.SilenceLimit
	}
	heard, _ := p.Heard()
	return p.State() == path.Down && now.Sub(heard) >= limit && !permanent(view, p)
}

// permanent reports whether p is kept however long it is silent, because it is a
// path that the list of peers calls for.
func permanent(view *gid.View, p *path.Path) bool {
	return view.Listed(p.Key().Remote) && view.IsSourceFor(p.Local(), p.Key().Remote)
}

// removePath forgets a path that has no connections.
func (d *directory) removePath(h *host, p *path.Path) {
	h.paths.remove(p)
	delete(d.byKey, p.Key())
	if !sharesRemote(p, h.paths.all) {
		delete(d.byRemote, p.Key().Remote)
		h.out.emit(p, Event{Kind: RemoteRemoved})
	}
	d.markChanged(h)
}

// removeHost forgets a host that has no path left.
func (d *directory) removeHost(h *host) {
	d.unindex(h)
	delete(d.byID, h.id)
	if d.byMember[h.member] == h {
		delete(d.byMember, h.member)
	}
	d.out.events.Push(Event{Kind: Removed, Host: h.id, MergedInto: h.mergedInto})
	// Compacting the list only now and then keeps the removal of many hosts linear.
	if len(d.list) > 2*len(d.byID) {
		d.list = slices.DeleteFunc(d.list, func(other *host) bool { return len(other.paths.all) == 0 })
	}
}
