package main

import (
	"fmt"

	"ipoibd/internal/secure"
)

type genkeyCmd struct{}

func (genkeyCmd) Help() string {
	return `Make one key for the cluster, copy the file to each host, and name it with
--key-file. Whoever can read it can join the link.

Example:
  (umask 077; ipoibd genkey > key)`
}

func (genkeyCmd) Run() error {
	_, err := fmt.Println(secure.GenerateKey())
	return err
}
