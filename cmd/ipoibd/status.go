package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

type statusCmd struct {
	Interface string `arg:"" optional:"" help:"Show only this interface."`
	JSON      bool   `help:"Print everything as JSON, counters included."`
}

func (*statusCmd) Help() string {
	return `Asks the daemon of this network namespace. Only root and the daemon's user may.

Examples:
  sudo ipoibd status
  sudo ipoibd status --json | jq '.interfaces[].peers[] | select(.up | not)'`
}

func (c *statusCmd) Run(ctx context.Context) error {
	daemons, err := c.query(ctx)
	if err != nil {
		return err
	}
	if c.JSON {
		return printJSON(daemons[0])
	}
	var texts []string
	for _, d := range daemons {
		texts = append(texts, formatStatus(d, newPalette()))
	}
	_, err = fmt.Print(strings.Join(texts, "\n"))
	return err
}

// query returns the daemons to show: exactly one for JSON.
func (c *statusCmd) query(ctx context.Context) ([]ipoib.Status, error) {
	if c.JSON && c.Interface == "" {
		only, err := control.Query(ctx)
		return []ipoib.Status{only}, err
	}
	daemons, err := control.QueryAll(ctx)
	if err != nil || c.Interface == "" {
		return daemons, err
	}
	var names []string
	for _, d := range daemons {
		for _, i := range d.Interfaces {
			if i.Name == c.Interface {
				d.Interfaces = []ipoib.InterfaceStatus{i}
				return []ipoib.Status{d}, nil
			}
			names = append(names, i.Name)
		}
	}
	return nil, fmt.Errorf("no daemon here has the interface %s; ask for %s", c.Interface, strings.Join(names, " or "))
}

// sheet is a page of headings, each over its labeled lines.
type sheet struct {
	strings.Builder
	palette
}

func (s *sheet) heading(kind, name string, c color, state string) {
	if s.Len() > 0 {
		s.WriteByte('\n')
	}
	fmt.Fprintf(s, "%s: %s\n", s.paint(bold, kind+" "+name), s.paint(c, state))
}

// line prints the parts with commas between, or nothing if there are none.
func (s *sheet) line(label string, parts ...string) {
	if text := strings.Join(parts, ", "); text != "" {
		fmt.Fprintf(s, "  %-13s %s\n", label+":", oneLine(text))
	}
}

func formatStatus(status ipoib.Status, p palette) string {
	s := sheet{palette: p}
	for _, i := range status.Interfaces {
		s.showInterface(i, status.GIDs)
		for _, peer := range i.Peers {
			s.showPeer(peer, i)
		}
	}
	return s.String()
}

func (s *sheet) showInterface(i ipoib.InterfaceStatus, gids []ipoib.GIDStatus) {
	switch i.State {
	case ipoib.StateActive:
		s.heading("interface", i.Name, green, "active")
	case ipoib.StateInit:
		s.heading("interface", i.Name, yellow, "init, waiting for an underlay address")
	case ipoib.StateDown:
		s.heading("interface", i.Name, red, "down, until: ip link set "+i.Name+" up")
	}
	var addresses []string
	for _, a := range i.Addresses {
		addresses = append(addresses, a.String())
	}
	s.line("addresses", addresses...)
	for _, d := range i.Duplicates {
		s.line("duplicate", fmt.Sprintf("%s is also claimed by %s", d.Address, d.Peer))
	}
	s.line("link", fmt.Sprintf("%s mode, MTU %d, P_Key %v, Q_Key %v", i.Mode, i.MTU, i.PKey, i.QKey))
	s.line("link address", i.LinkAddr)
	for _, g := range gids {
		if !slices.Contains(i.GIDs, g.Index) {
			continue
		}
		where := fmt.Sprintf("%s on %s", g.Address, g.Device)
		if g.VLAN != 0 {
			where += fmt.Sprintf(" (VLAN %d)", g.VLAN)
		}
		s.line(fmt.Sprintf("GID %d", g.Index), fmt.Sprintf("%s, link MTU %d, path MTU %d", where, g.LinkMTU, g.PathMTU))
	}
	var resolving []string
	for _, n := range i.Neighbors {
		if !n.Peer.IsValid() {
			resolving = append(resolving, n.Address.String())
		}
	}
	s.line("resolving", abridge(resolving)...)
	s.showCounters(i.Counters)
}

func (s *sheet) showCounters(c ipoib.Counters) {
	transfer := []string{formatBytes(c.Port.BytesReceived) + " received", formatBytes(c.Port.BytesTransmitted) + " sent"}
	if c.RC.Retransmitted > 0 {
		transfer = append(transfer, fmt.Sprintf("%d of %d packets resent", c.RC.Retransmitted, c.Port.PacketsTransmitted))
	}
	s.line("transfer", transfer...)
	if c.RC.ECNMarked+c.RC.CNPsHandled > 0 {
		s.line("congestion", fmt.Sprintf("%d CE marks seen, %d CNPs sent, %d received", c.RC.ECNMarked, c.RC.CNPsSent, c.RC.CNPsHandled))
	}
	drops := map[string][]string{}
	for _, d := range c.Drops {
		if d.Packets > 0 {
			drops[d.Direction] = append(drops[d.Direction], fmt.Sprintf("%d %s", d.Packets, d.Reason))
		}
	}
	s.line("dropped in", drops["receive"]...)
	s.line("dropped out", drops["transmit"]...)
}

func (s *sheet) showPeer(p ipoib.PeerStatus, i ipoib.InterfaceStatus) {
	name := p.Address.String()
	if len(i.GIDs) > 1 && p.Local.IsValid() {
		name += " from " + p.Local.String()
	}
	switch {
	case p.SilentSeconds == nil:
		s.heading("peer", name, red, "down, never heard from")
	case !p.Up:
		s.heading("peer", name, red, "down, silent for "+formatSeconds(*p.SilentSeconds))
	case *p.SilentSeconds < 1:
		s.heading("peer", name, green, "up")
	default:
		s.heading("peer", name, green, "up, heard "+formatSeconds(*p.SilentSeconds)+" ago")
	}
	var neighbors []string
	for _, n := range i.Neighbors {
		if n.Peer == p.Address {
			neighbors = append(neighbors, n.Address.String())
		}
	}
	s.line("neighbors", abridge(neighbors)...)
	if p.LinkAddr != "" {
		s.line("link", fmt.Sprintf("%s mode, MTU %d, path MTU %d", p.Mode, p.MTU, p.PathMTU))
		s.line("link address", p.LinkAddr)
	}
	for _, c := range p.Connections {
		s.line(fmt.Sprintf("lane %d", c.Lane), describeConnection(c, p)...)
	}
	if p.CrossingsWon+p.CrossingsLost > 0 {
		s.line("crossed REQs", fmt.Sprintf("%d won, %d lost", p.CrossingsWon, p.CrossingsLost))
	}
	s.line("last error", p.LastError)
}

// describeConnection leaves out what is usual, or the same as the peer's.
func describeConnection(c ipoib.ConnectionStatus, p ipoib.PeerStatus) []string {
	parts := []string{c.State, fmt.Sprintf("QPN %#06x", uint32(c.LocalQPN))}
	if c.RemoteQPN != 0 {
		parts[1] += fmt.Sprintf(" to %#06x", uint32(c.RemoteQPN))
	}
	if c.State != "established" {
		return parts
	}
	if c.MTU != p.MTU || c.PathMTU != p.PathMTU {
		parts = append(parts, fmt.Sprintf("MTU %d, path MTU %d", c.MTU, c.PathMTU))
	}
	if c.RTTSeconds > 0 {
		parts = append(parts, "RTT "+formatSeconds(c.RTTSeconds))
	}
	if c.Rate > 0 {
		parts = append(parts, "limited to "+scaled(float64(c.Rate), 1000, "bit/s", "kbit/s", "Mbit/s", "Gbit/s"))
	}
	if c.QueuedBytes > 0 {
		parts = append(parts, formatBytes(uint64(c.QueuedBytes))+" queued")
	}
	if !c.Selective {
		parts = append(parts, "plain RC")
	}
	if c.ReceiveOnly {
		parts = append(parts, "receive only")
	}
	return parts
}

func abridge(words []string) []string {
	const most = 8
	if len(words) <= most {
		return words
	}
	return append(words[:most:most], fmt.Sprintf("and %d more", len(words)-most))
}
