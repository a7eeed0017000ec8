package main

import (
	"context"
	"fmt"
	"os"

	"ipoibd/internal/demo"
	"ipoibd/ipoib"
)

type demoCmd struct{}

func (demoCmd) Help() string {
	return `Needs root. It does not touch this host's network, and leaves nothing behind.

Example:
  sudo ipoibd demo`
}

func (demoCmd) Run(ctx context.Context) error {
	binary, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program: %w; mount /proc", err)
	}
	return demo.Run(ctx, demo.Options{
		Binary:     binary,
		Out:        os.Stdout,
		ShowStatus: func(s ipoib.Status) { fmt.Print(formatStatus(s, newPalette(), true)) },
	})
}
