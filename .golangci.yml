version: "2"

run:
  build-tags: [interop, soak, kubernetes]
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - dupl
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocritic
    - gocyclo
    - godox
    - intrange
    - makezero
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    depguard:
      rules:
        no-io:
          files:
            - ${base-path}/{roce,rc,cm}/*.go
            - ${base-path}/ipoib/**
            - ${base-path}/internal/{wire,sched}/**
            - "!$test"
          deny:
            - { pkg: os, desc: protocol code does no I/O }
            - { pkg: syscall, desc: protocol code does no I/O }
            - { pkg: net/http, desc: protocol code does no I/O }
            - { pkg: golang.org/x/sys/unix, desc: protocol code does no I/O }
            - { pkg: ipoibd/internal/linux, desc: protocol code does no I/O }
            - { pkg: go.uber.org/zap, desc: protocol code reports events and leaves logging to its caller }
        one-owner:
          files: ["${base-path}/roce/*.go", "${base-path}/rc/*.go", "${base-path}/cm/*.go", "${base-path}/ipoib/internal/{neigh,host,path,gid}/*.go", "!$test"]
          deny:
            - { pkg: sync, desc: this code has one owner and no locks }
        wire:
          files: ["${base-path}/internal/wire/**", "!$test"]
          list-mode: lax
          allow: [ipoibd/roce, ipoibd/internal/wire]
          deny:
            - { pkg: ipoibd/, desc: codecs import only roce and each other }
        sched:
          files: ["${base-path}/internal/sched/**", "!$test"]
          list-mode: lax
          allow: [ipoibd/roce, ipoibd/internal/sched]
          deny:
            - { pkg: ipoibd/, desc: queues and timers import only roce and each other }
        linux:
          files: ["${base-path}/internal/linux/**", "${base-path}/tun/*.go", "!$test"]
          deny:
            - { pkg: ipoibd/internal/daemon, desc: the Linux layer is below the daemon }
            - { pkg: ipoibd/internal/config, desc: the Linux layer is below the configuration }
            - { pkg: ipoibd/internal/tools, desc: the Linux layer is below the tools }
        daemon:
          files: ["${base-path}/internal/daemon/*.go", "${base-path}/internal/diagnosis/*.go", "${base-path}/metrics/*.go", "!$test"]
          list-mode: lax
          allow: [ipoibd/internal/tools/ping]
          deny:
            - { pkg: ipoibd/internal/tools, desc: "of the tools, the daemon needs only ping" }
        config:
          files: ["${base-path}/internal/config/**", "!$test"]
          deny:
            - { pkg: ipoibd/internal/tools/doctor, desc: doctor is above the configuration }
            - { pkg: ipoibd/internal/linux/fib, desc: the configuration describes routes with its own types }
        production:
          files: [$all, "!$test", "!${base-path}/internal/testkit/**", "!${base-path}/bench/*.go"]
          deny:
            - { pkg: ipoibd/internal/testkit, desc: only tests and benchmarks use the test kit }
            - { pkg: github.com/gopacket/gopacket, desc: its protocol decoders would add 2 MiB to every daemon }
    exhaustive:
      default-signifies-exhaustive: true
    gocyclo:
      min-complexity: 25
    misspell:
      ignore-rules: [ect]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [ipoibd]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
