# Copy this file to /etc/ipoibd/ipoibd.yaml and change the addresses. Then:
#
#   ipoibd check --config /etc/ipoibd/ipoibd.yaml
#   systemctl enable --now ipoibd
#
# Settings that are commented out show their default, unless marked "example".

# For an encrypted cluster, set these two, and delete peers and addresses below.
# This file is then the same on every host. Make each host's key on that host:
#   ipoibd genkey > host.key; ipoibd pubkey < host.key
#   chgrp ipoibd host.key; chmod 640 host.key
#hosts_file: none            # or a path, such as /etc/ipoibd/hosts.yaml
#host_key_file: none         # or a path, such as /etc/ipoibd/host.key

# The Ethernet addresses of the hosts on the link. A host skips itself, so one
# list serves all. Only these hosts, and those under allow, are admitted.
peers: [192.0.2.1, 192.0.2.2]

# The addresses or devices to use. The default is this host's own addresses in
# peers, or else that of the route to the first peer.
# With bind and no peers, the hosts of one segment find each other by multicast.
#bind: eth0                  # example
#allow: [203.0.113.0/24]     # example

# Encrypts the link with one shared key. Make the file once, copy it to each host,
# and give it owner root:ipoibd and mode 640:  ipoibd genkey > key
#key_file: none              # or a path, such as /etc/ipoibd/key
#encryption: auto            # require with a key; prefer also talks to hosts without

# Keeps overlay traffic off the underlay, also while the daemon is down, until
# "ipoibd remove". Turn it off on a gateway between the two networks.
#leak_protection: auto       # on whenever encryption is required

# The interface and every route through it outlive a restart, a crash and an
# upgrade. "ipoibd remove" deletes it once the daemon has stopped.
persist: true

interfaces:
  - name: ib0
    addresses: [198.51.100.1/24]   # different on every host
    #mode: connected
    #mtu: 65520
    #pkey: 0xffff
    #routes: [{to: 203.0.113.0/24, via: 198.51.100.2}]   # example

#port: 4791
#connections: 1              # per peer; more spread the load over cores and paths
#dscp: 0
#cnp_dscp: 48
#busy_poll: 100us            # example; shorter round trips, for more CPU
#max_rate: 2gbit             # example; for each connection, not each peer

#metrics: 127.0.0.1:9791
#probe_allow: [192.0.2.0/24] # example; what /probe may ping besides the peers
#log_level: info
#log_format: console
