package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"ipoibd/internal/config"
	"ipoibd/internal/daemon"
)

type runCmd struct {
	config.Flags `embed:""`
}

func (*runCmd) Help() string {
	return `With no command, ipoibd runs in the foreground and logs to stderr. SIGTERM and
SIGINT disconnect and exit; SIGHUP reloads the configuration.

Examples:
  Two hosts, 192.0.2.1 and 192.0.2.2:
    host-a# ipoibd --addr 198.51.100.1/24 --peer 192.0.2.2
    host-b# ipoibd --addr 198.51.100.2/24 --peer 192.0.2.1
  Every host on a segment, found by multicast:
    ipoibd --addr 198.51.100.1/24 --bind eth0
  From a file, with one setting changed:
    ipoibd --config /etc/ipoibd/ipoibd.yaml --log-level debug`
}

func (c *runCmd) Run(ctx context.Context, hup hangups) error {
	// The link must not go down because whatever reads the log has.
	signal.Ignore(syscall.SIGPIPE)

	load := func() (config.Config, error) { return loadConfig(ctx, c.Flags) }
	cfg, err := load()
	if ctx.Err() != nil {
		return nil //nolint:nilerr // Told to stop before it began.
	}
	if err != nil {
		return err
	}
	level := zap.NewAtomicLevelAt(cfg.LogLevel)
	log := newLogger(cfg.LogFormat, level)

	reload := make(chan struct{})
	go func() {
		for range hup {
			reload <- struct{}{}
		}
	}()
	err = daemon.Run(ctx, daemon.Options{Config: cfg, Log: log, Level: level, Version: buildVersion(), Reload: reload, Load: load})
	if err != nil && cfg.LogFormat == config.LogJSON {
		log.Error(oneLine(err.Error())) // a collector expects nothing but JSON
		return errReported
	}
	return err
}

// newLogger leaves out callers and stack traces, which mean nothing to an operator.
func newLogger(format config.LogFormat, level zap.AtomicLevel) *zap.Logger {
	layout := zapcore.EncoderConfig{
		TimeKey:        "ts",
		LevelKey:       "level",
		MessageKey:     "msg",
		EncodeTime:     zapcore.TimeEncoderOfLayout("2006-01-02T15:04:05.000Z07:00"),
		EncodeLevel:    zapcore.LowercaseLevelEncoder,
		EncodeDuration: zapcore.StringDurationEncoder,
	}
	encoder := zapcore.NewJSONEncoder(layout)
	if format == config.LogConsole {
		layout.EncodeLevel, layout.ConsoleSeparator = zapcore.CapitalLevelEncoder, " "
		encoder = zapcore.NewConsoleEncoder(layout)
	}
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), level))
}
