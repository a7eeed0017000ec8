# Every key of the first release, none at its default. Files like this one are
# in use: add new samples beside it, and never edit it.
bind: 192.0.2.1
peers: [192.0.2.2, storage-3.example.net]
allow: [203.0.113.0/24]
port: 14791
connections: 4
workers: 2
gso: false
dscp: 26
cnp_dscp: 46
priority: 3
max_rate: 2.5gbit
metrics: "[::1]:9800"
log_level: debug
log_format: json
dcqcn:
  cnp_interval: 50us
  alpha_period: 55us
  gain: 1/256
  increase_period: 2ms
  increase_bytes: 10000000
  fast_recovery_steps: 4
  additive_increase: 40mbit
  hyper_increase: 200mbit
  min_rate: 1mbit
interfaces:
  - name: ib0
    addresses: [198.51.100.1/24, "2001:db8:1b::1/64"]
    pkey: 0x800a
    mtu: 9000
  - name: ib1
    addresses: 198.18.0.1/16
    bind: [eth1, "2001:db8::1"]
    peers: []
    allow: ["2001:db8:2::/48"]
    group: 239.192.0.7
    mode: datagram
    pkey: 0x000b
    qkey: 0x1234
    qpn: 0x48
