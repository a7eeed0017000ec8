// Package pages bounds what the readers of a large report, such as the metrics
// of thousands of peers, can cost the daemon, however many and slow they are.
//
//   - Readers that wait together share one page. It is made after they all
//     asked, so none is ever given a stale one.
//   - Making pages takes a tenth of one core, and sending them 64 MiB a second.
//     An occasional reader waits for neither limit.
//   - Two pages exist at most. When a third is needed, the readers that have
//     kept one waiting are cut off.
//
// It imports nothing else of ipoibd.
package pages
