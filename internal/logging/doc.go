// Package logging is the daemon's log: zap in front of a bounded queue, so that
// no caller waits for whatever reads it. One goroutine makes ordinary blocking
// writes, because the descriptor, and so its flags, are shared with others.
//
// It imports nothing else of ipoibd.
package logging
