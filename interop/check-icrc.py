"""Counts the RoCEv2 packets over IPv4 in a pcap file whose ICRC Scapy agrees with.

usage: /usr/bin/python3 check-icrc.py FILE
"""

import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapReader

right = wrong = 0
for data, _ in RawPcapReader(sys.argv[1]):
    ip = Ether(data).payload
    if not (isinstance(ip, IP) and isinstance(ip.payload, UDP) and ip.payload.dport == 4791):
        continue
    bth = ip[BTH]
    if bth.compute_icrc(b"") == bth.icrc.to_bytes(4, "big"):
        right += 1
    else:
        wrong += 1
print(f"{right} right, {wrong} wrong")
