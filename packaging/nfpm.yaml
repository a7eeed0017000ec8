# package.sh sets the variables. layout.sh decides what lies under ROOT.
name: ipoibd
arch: ${ARCH}
platform: linux
version: ${NUMBER}
version_schema: none
section: net
priority: optional
maintainer: The ipoibd project
description: |
  IPoIB connected-mode interface on ordinary Ethernet
  ipoibd gives a Linux host an IP-over-InfiniBand interface (RFC 4755), carried
  by its own software RoCEv2. It needs no RDMA hardware or kernel module.
contents:
  - src: ${ROOT}/usr
    dst: /usr
    expand: true
  - dst: /etc/ipoibd
    type: dir
  - dst: /usr/share/ipoibd
    type: dir
scripts:
  postinstall: packaging/scripts/postinstall
  preremove: packaging/scripts/preremove
  postremove: packaging/scripts/postremove
rpm:
  buildhost: localhost
