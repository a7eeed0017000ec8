// Package station gets the replies to a ping from the RoCEv2 port, which only
// one process can hold on each address.
//
// An [Ear] holds the port for pings alone, and a [Desk] shares it with a daemon's
// links. A [Relay] lets either pass replies on to other processes. A [Station], in
// the ping command, uses a relay where there is one, and an ear elsewhere.
//
// A relay is an abstract Unix socket, so it serves its network namespace and any
// user in it. That is safe in both directions. The holder sends nothing for a
// client, and passes on only the replies that bear the client's ticket. A false
// relay cannot forge one, since it never learns the random ID of a request.
package station
