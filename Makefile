# "make help" lists the targets. Those that make network namespaces need root.

ifndef GO
GO := $(shell scripts/find-go)
endif
ifeq ($(GO),)
$(error Go was not found: install it from https://go.dev/dl, or say where it is with "make GO=/path/to/go")
endif
# Tests and scripts call go by name, and sudo resets PATH.
export PATH := $(shell $(GO) env GOROOT)/bin:$(PATH):/usr/sbin:/sbin

ifndef VERSION
VERSION := $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
endif
LDFLAGS = -X main.version=$(VERSION)

# Tools are installed once for each version, outside the checkout and go.mod.
export TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ipoibd
GOLANGCI_VERSION := 2.12.2
GOLANGCI_DIR := $(TOOLS)/golangci-lint-$(GOLANGCI_VERSION)
GOLANGCI := $(GOLANGCI_DIR)/bin/golangci-lint

LAB_PACKAGES := iproute2 iputils-ping nftables ethtool time
BUILD_TAGS := interop,soak,kubernetes
FUZZTIME ?= 30s
BENCHFLAGS ?=

WITH_BINARY := IPOIBD_BINARY=$(CURDIR)/bin/ipoibd

# Tests make namespaces only through the lab package, so those that do not import
# it need no root. The simulator needs none either, but takes too long.
QUICK_PACKAGES = $(shell $(GO) list -buildvcs=false -f '{{.ImportPath}} {{.TestImports}} {{.XTestImports}}' ./... | \
	grep -Ev 'testkit/lab[] ]|^ipoibd/internal/testkit/sim ' | cut -d' ' -f1)

# These packages' tests are simulations, each with one goroutine and its own clock. They
# need neither the race detector nor a processor at any particular time.
SIMULATED_PACKAGES := ipoibd/cm ipoibd/rc ipoibd/internal/testkit/sim
# e2e and compat only drive other processes, so the race detector would find nothing there.
RACE_PACKAGES = $(filter-out $(SIMULATED_PACKAGES) ipoibd/e2e ipoibd/compat,$(shell $(GO) list -buildvcs=false ./...))

.PHONY: build demo quick test test-simulated test-real-time test-tools compat lint interop interop-tools bench bench-release soak fuzz clean help root

build: ## Build a static bin/ipoibd
	CGO_ENABLED=0 $(GO) build -trimpath -buildvcs=false -ldflags '$(LDFLAGS)' -o bin/ipoibd ./cmd/ipoibd
	@[ -z "$$SUDO_UID" ] || chown -R --reference=. bin 2>/dev/null || true

demo: root build ## Link two namespaces and send traffic between them (root)
	bin/ipoibd demo

quick: ## Run the tests that need no root, in under a minute
	@scripts/go-test $(QUICK_PACKAGES)

test: root build test-tools ## Run the unit, simulator and end-to-end tests (root)
	@$(MAKE) --no-print-directory --keep-going --jobs 2 test-simulated test-real-time

# The simulated tests run at idle priority, so that they do not delay the real-time tests.
test-simulated:
	chrt --idle 0 scripts/go-test -timeout 25m $(SIMULATED_PACKAGES)

# By default the race detector waits for a second at the end of each package.
test-real-time:
	@CGO_ENABLED=1 GORACE=atexit_sleep_ms=0 $(WITH_BINARY) scripts/go-test -race $(RACE_PACKAGES)
	$(WITH_BINARY) scripts/go-test -parallel 6 -timeout 15m ./e2e

test-tools:
	@scripts/need $(LAB_PACKAGES) gcc libc6-dev
	$(GO) mod download

compat: root build ## Compare the checkout with the latest release, which needs git history (root)
	@scripts/need $(LAB_PACKAGES)
	$(WITH_BINARY) scripts/go-test -parallel 4 ./compat

lint: $(GOLANGCI) ## Run the static checks
	$(GO) mod tidy -diff
	$(GO) build -buildvcs=false ./...
	GOARCH=arm64 $(GO) build -buildvcs=false ./...
	$(GO) vet -tags $(BUILD_TAGS) ./...
	$(GOLANGCI) run --build-tags $(BUILD_TAGS) ./...

# Building the linter takes minutes, so a prebuilt one is used where possible.
$(GOLANGCI):
ifneq ($(shell command -v micromamba),)
	micromamba create --yes --quiet --prefix $(GOLANGCI_DIR) --channel conda-forge golangci-lint=$(GOLANGCI_VERSION)
else
	CGO_ENABLED=0 GOBIN=$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_VERSION)
endif

interop: root build interop-tools ## Test against Linux's IPoIB driver, tshark, Scapy and Prometheus (root)
	$(WITH_BINARY) scripts/go-test -tags interop -timeout 20m ./interop/...

interop-tools:
	@scripts/need $(LAB_PACKAGES) $$(sed 's/#.*//' interop/packages.txt)
	$(GO) mod download
	interop/rxe-lab/ipoib-rxe/build
	RXE_GUEST_KERNEL=oldest interop/rxe-lab/rxe-guest -b

bench: root build ## Compare with other tunnels and the bare link; BENCHFLAGS=-h for choices (root)
	@scripts/need $(LAB_PACKAGES) iperf3 nebula openmpi-bin libopenmpi-dev gcc redis-server redis-tools
	$(GO) run -buildvcs=false ./bench -ipoibd bin/ipoibd -tools $(TOOLS) $(BENCH_PRESET) $(BENCHFLAGS)

bench-release: BENCH_PRESET = -contenders ipoibd,baseline -baseline release
bench-release: bench ## Compare with the latest release, and mark each loss of more than 5 % (root)

soak: root build ## Run the long tests (root)
	@scripts/need $(LAB_PACKAGES)
	$(WITH_BINARY) $(GO) test -v -count=1 -p 1 -timeout 0 -tags soak -run Soak ./...

fuzz: ## Run every fuzz target for FUZZTIME
	scripts/fuzz $(FUZZTIME)

clean: ## Remove what was built
	rm -rf bin dist .cache

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 16

root:
	@[ "$$(id -u)" = 0 ] || { echo 'This makes network namespaces, which needs root: run "sudo make $(MAKECMDGOALS)".' >&2; exit 1; }

-include packaging/packaging.mk
-include packaging/kubernetes/kubernetes.mk
