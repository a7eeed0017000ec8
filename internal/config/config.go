package config

import (
	"net/netip"
	"runtime"
	"time"

	"go.uber.org/zap/zapcore"

	"ipoibd/internal/secure"
	"ipoibd/ipoib"
	"ipoibd/rc"
	"ipoibd/roce"
)

// Defaults and limits that other packages refer to.
const (
	DefaultPort    = 4791
	DefaultMetrics = "127.0.0.1:9791"
	MaxMTU         = ipoib.MaxMTU
	MaxInterfaces  = 30
	MaxConnections = 16
	MaxWorkers     = 16
)

// Config is the effective, validated configuration of one daemon.
type Config struct {
	Port        uint16
	Connections int // per peer
	Workers     int // as written, where 0 is automatic: use WorkerCount
	GSO         bool
	BusyPoll    time.Duration
	DSCP        DSCP
	CNPDSCP     DSCP
	Priority    int     // SO_PRIORITY; 0 leaves it to the kernel
	MaxRate     rc.Rate // 0 is no limit
	DCQCN       rc.DCQCN
	Metrics     Metrics
	ProbeAllow  []netip.Prefix // targets that /probe accepts besides the peers
	ProbeOnly   bool           // serve /probe, and make no interface
	LogLevel    zapcore.Level
	LogFormat   LogFormat
	KeyFile     string       // empty: none
	Encryption  Encryption   // as written, where empty is automatic
	Keys        []secure.Key // from KeyFile; none if encryption is off
	HostKeyFile string       // empty: none
	HostKey     *secure.Key  // from HostKeyFile; nil if encryption is off
	Interfaces  []Interface  // at least one

	// Warnings are about values that are accepted, but probably not what was meant.
	Warnings []string
}

// Interface is one IPoIB interface, with the device-wide lists already
// inherited. At least one of Bind, Peers and HostsFile is set, except with ProbeOnly.
type Interface struct {
	Name      string
	Addresses []netip.Prefix
	Bind      []Bind // empty: the route to the first peer
	Peers     []Peer
	Allow     []netip.Prefix
	HostsFile string     // empty: none. It excludes Peers and Allow.
	Hosts     *Hosts     // from HostsFile
	Group     netip.Addr // zero: the link's default
	Mode      Mode
	MTU       int // 0 only in datagram mode: follow the path MTU
	PKey      roce.PKey
	QKey      roce.QKey
	QPN       roce.QPN // 0: the link's stable default
	Routes    []Route
	Persist   bool // the interface stays when the daemon exits

	// LeakProtection is the setting as written. Use Config.ProtectsFromLeaks.
	LeakProtection Switch
}

// Route is a static route through an interface, in the main table.
type Route struct {
	To     netip.Prefix
	Via    []netip.Addr // empty if To is on the link
	Metric int
}

// Bind names underlay addresses: one address, or all those of a device.
// Exactly one field is set.
type Bind struct {
	Addr   netip.Addr
	Device string
}

func (b Bind) String() string {
	if b.Addr.IsValid() {
		return b.Addr.String()
	}
	return b.Device
}

// Peer is another host's underlay address, or a name for it. Exactly one
// field is set.
type Peer struct {
	Addr netip.Addr
	Name string
}

func (p Peer) String() string {
	if p.Addr.IsValid() {
		return p.Addr.String()
	}
	return p.Name
}

// Metrics says where to serve /metrics, /healthz, /readyz and /probe.
type Metrics struct {
	Addr     string // empty: off
	Required bool   // the operator chose Addr, so failing to bind it is an error
}

// DSCP is a DiffServ code point, 0 to 63.
type DSCP uint8

// Mode is how an interface carries unicast IP.
type Mode string

// The modes of RFC 4755 and RFC 4391.
const (
	Connected Mode = "connected"
	Datagram  Mode = "datagram"
)

// LogFormat is the encoding of log lines.
type LogFormat string

// The log formats.
const (
	LogConsole LogFormat = "console"
	LogJSON    LogFormat = "json"
)

// Default returns the device-wide defaults, with no interface.
func Default() Config {
	return Config{
		Port:        DefaultPort,
		Connections: 1,
		GSO:         true,
		CNPDSCP:     48,
		DCQCN:       rc.DefaultDCQCN(),
		Metrics:     Metrics{Addr: DefaultMetrics},
		LogLevel:    zapcore.InfoLevel,
		LogFormat:   LogConsole,
	}
}

// DefaultInterface returns the defaults of a connected-mode interface. The
// caller must add a Bind or a Peer.
func DefaultInterface(name string) Interface {
	return Interface{Name: name, Mode: Connected, MTU: MaxMTU, PKey: roce.DefaultPKey, QKey: 0xb1b}
}

// WorkerCount is the number of data-path workers to run. They share the
// connections to all peers.
func (c Config) WorkerCount() int {
	if c.Workers != 0 {
		return c.Workers
	}
	// Half of the CPUs are left for the kernel's packet processing. Each worker has
	// its own buffers, so more than a few start only if there are connections for them.
	const usualLimit = 4
	return max(1, min(runtime.GOMAXPROCS(0)/2, max(usualLimit, c.Connections), MaxWorkers))
}
