package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"go.uber.org/zap"

	"ipoibd/internal/config"
	"ipoibd/internal/daemon"
	"ipoibd/internal/logging"
)

type runCmd struct {
	config.Flags `embed:""`
}

func (*runCmd) Help() string {
	return `With no command, ipoibd runs in the foreground and logs to stderr. SIGTERM and
SIGINT disconnect and exit; SIGHUP reloads the configuration.

Examples:
  An encrypted cluster, with the same command on every host:
    ipoibd --hosts-file hosts.yaml --host-key-file host.key
  Two hosts, 192.0.2.1 and 192.0.2.2:
    host-a# ipoibd --addr 198.51.100.1/24 --peer 192.0.2.2
    host-b# ipoibd --addr 198.51.100.2/24 --peer 192.0.2.1
  Every host on a segment, found by multicast:
    ipoibd --addr 198.51.100.1/24 --bind eth0
  From a file, with one setting changed:
    ipoibd --config /etc/ipoibd/ipoibd.yaml --log-level debug`
}

// These bound how long an exit waits for a slow reader of the log. The wait after a failure
// is longer, so that the error is seen, but must not block a restart forever.
const (
	flushOnSignal  = 250 * time.Millisecond
	flushOnFailure = 5 * time.Second
)

func (c *runCmd) Run(ctx context.Context, hup hangups) error {
	// The link must stay up if the reader of the log exits or stalls.
	signal.Ignore(syscall.SIGPIPE)
	stderr := logging.NewQueue(os.Stderr)

	err := c.serve(ctx, hup, stderr)
	if err != nil && !errors.Is(err, errReported) {
		printFailure(stderr, err)
		err = errors.Join(errReported, err)
	}
	flushCtx, cancel := context.WithTimeout(ctx, flushOnFailure)
	defer cancel()
	flush(flushCtx, stderr)
	return err
}

// printFailure prints a command's final error. If stderr is systemd's journal, it adds the priority.
func printFailure(w io.Writer, err error) {
	var line strings.Builder
	if logging.ToJournal() {
		line.WriteString(logging.Priority(zap.ErrorLevel))
	}
	printError(&line, err)
	_, _ = io.WriteString(w, line.String())
}

// flush waits until the queue is written, or until flushOnSignal after ctx ends.
func flush(ctx context.Context, q *logging.Queue) {
	q.Flush(ctx)
	last, cancel := context.WithTimeout(context.Background(), flushOnSignal)
	defer cancel()
	q.Flush(last)
}

func (c *runCmd) serve(ctx context.Context, hup hangups, stderr *logging.Queue) error {
	cfg, err := loadConfig(ctx, c.Flags)
	if ctx.Err() != nil {
		return nil //nolint:nilerr // A signal ended the daemon before it started, which is not a failure.
	}
	if badFile, ok := errors.AsType[*config.ReferencedFileError](err); ok {
		daemon.ProtectAfterFailure(&badFile.Config)
	}
	if err != nil {
		return err
	}
	encoder := logging.JSON()
	if cfg.LogFormat == config.LogConsole {
		encoder = logging.Console()
	}
	if logging.ToJournal() {
		encoder = logging.WithPriority(encoder)
	}
	level := zap.NewAtomicLevelAt(cfg.LogLevel)
	log := logging.New(stderr, encoder, level)
	zap.RedirectStdLog(log) // Some libraries use Go's standard logger.
	for _, w := range cfg.Warnings {
		log.Warn(oneLine(w))
	}

	reload, load := c.reloads(hup)
	err = daemon.Run(ctx, daemon.Options{Config: cfg, Log: log, Level: level, Version: buildVersion(), Reload: reload, Load: load})
	if err != nil && cfg.LogFormat == config.LogJSON {
		log.Error(oneLine(err.Error())) // A log collector expects only JSON.
		return errReported
	}
	return err
}

// reloads reads the configuration after each SIGHUP, and only then tells the daemon.
// The daemon therefore never waits for a large file or a hung mount.
func (c *runCmd) reloads(hup hangups) (ready <-chan struct{}, load func() (config.Config, error)) {
	type outcome struct {
		config config.Config
		err    error
	}
	reload, outcomes := make(chan struct{}), make(chan outcome, 1)
	go func() {
		for range hup {
			cfg, err := config.Load(c.Flags)
			outcomes <- outcome{cfg, err}
			reload <- struct{}{}
		}
	}()
	return reload, func() (config.Config, error) {
		o := <-outcomes
		return o.config, o.err
	}
}
