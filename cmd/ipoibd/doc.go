// Ipoibd gives a Linux host an IPoIB connected-mode interface on ordinary
// Ethernet, over its own software RoCEv2. Run "ipoibd --help" for its commands.
//
// This package owns what an operator types and reads: flags, help, signals,
// exit codes and the layout of output. The work is done in internal packages.
package main
