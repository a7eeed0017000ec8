package logging

import (
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// JSON writes each line as an object.
func JSON() zapcore.Encoder { return zapcore.NewJSONEncoder(layout()) }

// Console writes lines for people.
func Console() zapcore.Encoder {
	l := layout()
	l.EncodeLevel, l.ConsoleSeparator = zapcore.CapitalLevelEncoder, " "
	if ToJournal() {
		l.TimeKey = "" // the journal shows its own
	}
	return zapcore.NewConsoleEncoder(l)
}

// layout leaves out callers and stack traces, which mean nothing to an operator.
func layout() zapcore.EncoderConfig {
	return zapcore.EncoderConfig{
		TimeKey:        "ts",
		LevelKey:       "level",
		MessageKey:     "msg",
		EncodeTime:     zapcore.TimeEncoderOfLayout("2006-01-02T15:04:05.000Z07:00"),
		EncodeLevel:    zapcore.LowercaseLevelEncoder,
		EncodeDuration: zapcore.StringDurationEncoder,
	}
}

// New returns a logger that writes to q. Where lines are lost it writes one
// that counts them, whatever the level.
func New(q *Queue, encoder zapcore.Encoder, level zapcore.LevelEnabler) *zap.Logger {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.announce = func(gap uint64) []byte {
		entry := zapcore.Entry{Time: time.Now(), Level: zapcore.WarnLevel, Message: "log lines were lost: stderr did not take them"}
		line, _ := encoder.EncodeEntry(entry, []zap.Field{zap.Uint64("lines", gap)}) // A number always encodes.
		return line.Bytes()
	}
	out := zapcore.AddSync(q)
	return zap.New(zapcore.NewCore(encoder, out, level), zap.ErrorOutput(out))
}
