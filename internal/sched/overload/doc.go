// Package overload tells from response times that a peer or a whole link is overloaded, as
// when a cluster starts at once on hosts that are short of CPU. Answers are then late rather
// than lost, and repeating requests at the usual intervals would keep the hosts overloaded.
//
// Plain exponential back-off would also slow the recovery from loss, which depends on
// frequent repeats. The package imports only roce.
package overload
