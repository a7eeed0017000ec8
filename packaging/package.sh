#!/bin/sh
# Builds a .deb, an .rpm and a tarball for each architecture, and SHA256SUMS.
#
#   GO=go NFPM=nfpm package.sh DIRECTORY VERSION ARCH...
#
# `make package` runs it from the top of the tree.
set -eu
umask 022

mkdir -p "$1"
dist=$(cd "$1" && pwd) version=$2
shift 2

# Both package managers want a leading digit and give the hyphen a meaning of
# its own: v1.2.0-3-gabc becomes 1.2.0+3.gabc, and v1.2.0-rc1 1.2.0~rc1. With
# no tag yet, the commit's date keeps upgrades in order.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
case $version in
v[0-9]*.* | [0-9]*.*) number=$(echo "${version#v}" | sed -E 's/^([0-9.]+)-(alpha|beta|rc)/\1~\2/; s/-/+/; s/-/./g') ;;
*) number=0.0.0+$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S).$(echo "$version" | tr - .) ;;
esac
export SOURCE_DATE_EPOCH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -f "$dist"/ipoibd_*.deb "$dist"/ipoibd_*.rpm "$dist"/ipoibd_*.tar.gz

for arch; do
	name=ipoibd_${number}_$arch
	binary=$work/ipoibd.$arch
	CGO_ENABLED=0 GOOS=linux GOARCH=$arch "$GO" build -trimpath \
		-ldflags "-s -w -X main.version=$version" -o "$binary" ./cmd/ipoibd

	for format in deb rpm; do
		root=$work/$format.$arch
		packaging/layout.sh install "$root" /usr "$binary"
		gzip -9n "$root/usr/share/man/man8/ipoibd.8"
		case $format in
		deb) rm -r "$root/usr/share/zsh/site-functions" ;;
		rpm) rm -r "$root/usr/share/zsh/vendor-completions" ;;
		esac
		ROOT=$root ARCH=$arch NUMBER=$number "$NFPM" package \
			--config packaging/nfpm.yaml --packager "$format" --target "$dist/$name.$format"
	done

	packaging/layout.sh install "$work/tar.$arch" /usr/local "$binary"
	mv "$work/tar.$arch/usr/local" "$work/$name"
	tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" \
		-czf "$dist/$name.tar.gz" "$name"
done

cd "$dist"
sha256sum ipoibd_*.deb ipoibd_*.rpm ipoibd_*.tar.gz >SHA256SUMS
