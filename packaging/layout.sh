#!/bin/sh
# Lays out the installed files, for `make install` and for every package.
#
#   layout.sh install DESTDIR PREFIX BINARY
#   layout.sh remove  DESTDIR PREFIX
#
# Run it from the top of the tree. Completions come from bin/ipoibd, because
# BINARY may be for another architecture.
set -eu
umask 022

action=$1 destdir=$2 prefix=${3%/} binary=${4:-}

# place MODE PATH COMMAND...: PATH, under the prefix, holds what COMMAND prints.
place() {
	mode=$1 target=$destdir$prefix/$2
	shift 2
	if [ "$action" = remove ]; then
		rm -f "$target"
		return
	fi
	mkdir -p "${target%/*}"
	# By way of a rename, since a running binary cannot be written to.
	"$@" >"$target.new"
	chmod "$mode" "$target.new"
	mv -f "$target.new" "$target"
}

prefixed() {
	sed -e "s|/usr/bin/ipoibd|$prefix/bin/ipoibd|g" -e "s|/usr/share/ipoibd|$prefix/share/ipoibd|g" "$1"
}

place 755 bin/ipoibd cat "$binary"
place 644 lib/systemd/system/ipoibd.service prefixed packaging/ipoibd.service
place 644 lib/systemd/network/10-ipoibd.network cat packaging/10-ipoibd.network
place 644 lib/udev/rules.d/86-ipoibd.rules cat packaging/86-ipoibd.rules
place 644 lib/sysusers.d/ipoibd.conf cat packaging/ipoibd.sysusers
place 644 share/man/man8/ipoibd.8 prefixed packaging/ipoibd.8
place 644 share/ipoibd/ipoibd.example.yaml cat packaging/ipoibd.example.yaml
place 644 share/ipoibd/alerts.yaml prefixed packaging/alerts.yaml
place 644 share/ipoibd/troubleshooting.md cat docs/troubleshooting.md
place 644 share/ipoibd/scrape-probe.yaml cat packaging/scrape-probe.yaml
place 644 share/ipoibd/dashboard.json cat packaging/dashboard.json
place 644 share/bash-completion/completions/ipoibd bin/ipoibd completion bash
place 644 share/zsh/site-functions/_ipoibd bin/ipoibd completion zsh
if [ "$prefix" = /usr ]; then # where Debian's zsh looks instead
	place 644 share/zsh/vendor-completions/_ipoibd bin/ipoibd completion zsh
fi
place 644 share/fish/vendor_completions.d/ipoibd.fish bin/ipoibd completion fish

if [ "$action" = remove ]; then
	rmdir "$destdir$prefix/share/ipoibd" 2>/dev/null || true
elif [ -z "$destdir" ]; then
	cat <<-END
		Installed $prefix/bin/ipoibd. To run it as a service:
		  systemd-sysusers && systemctl daemon-reload
		  install -D -m 644 $prefix/share/ipoibd/ipoibd.example.yaml /etc/ipoibd/ipoibd.yaml   # then edit it
		  systemctl enable --now ipoibd
	END
fi
