# Installation and packages. The top-level Makefile includes this file, and
# gives it GO, VERSION, TOOLS and the build target.

PREFIX ?= /usr/local
DIST   ?= dist
ARCHES ?= amd64 arm64

NFPM_VERSION := v2.45.2
NFPM := $(TOOLS)/nfpm-$(NFPM_VERSION)/nfpm

.PHONY: install uninstall package

install: build ## Install under DESTDIR and PREFIX
	packaging/layout.sh install '$(DESTDIR)' '$(PREFIX)' bin/ipoibd

uninstall: ## Remove what install put there
	packaging/layout.sh remove '$(DESTDIR)' '$(PREFIX)'

package: build $(NFPM) ## Write .deb, .rpm, tarballs and checksums to dist/
	GO='$(GO)' NFPM='$(NFPM)' packaging/package.sh '$(DIST)' '$(VERSION)' $(ARCHES)

$(NFPM):
	CGO_ENABLED=0 GOBIN=$(@D) $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

# The tests build packages from a namespace where nothing can be fetched.
interop: $(NFPM)
