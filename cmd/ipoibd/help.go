package main

import (
	"cmp"
	"fmt"
	"go/doc/comment"
	"io"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/alecthomas/kong"
)

const summary = "An IPoIB connected-mode interface (RFC 4755) on ordinary Ethernet, over RoCEv2."

// flagColumn is where the help for a flag starts, just after the longest name.
const flagColumn = 25

// printHelp replaces kong's help printer, which would not show the daemon's flags at the top level.
func printHelp(_ kong.HelpOptions, ctx *kong.Context) error {
	w, app, node := ctx.Stdout, ctx.Model, ctx.Selected()
	if node == nil || node == app.DefaultCmd {
		node = app.DefaultCmd
		fmt.Fprintf(w, "Usage: ipoibd [flags]\n       ipoibd COMMAND [flags]\n\n%s\n\n%s\n\nCommands:\n", summary, node.Detail)
		for _, command := range visibleCommands(app) {
			printRow(w, 14, command.Name, command.Help)
		}
	} else {
		printUsage(w, node)
	}
	fmt.Fprintln(w, "\nFlags:")
	for _, flag := range flagsOf(app, node) {
		name := "--" + flag.Name
		switch {
		case flag.Tag.Negatable != "":
			name = "--[no-]" + flag.Name
		case !flag.IsBool():
			name += " " + cmp.Or(flag.PlaceHolder, "VALUE")
		}
		if flag.Short != 0 && flag != app.HelpFlag {
			name = fmt.Sprintf("-%c, %s", flag.Short, name)
		}
		printRow(w, flagColumn, name, flag.Help)
	}
	return nil
}

func printUsage(w io.Writer, command *kong.Node) {
	fmt.Fprintf(w, "Usage: ipoibd %s [flags]", command.Name)
	for _, arg := range command.Positional {
		name := strings.ToUpper(arg.Name)
		if arg.IsSlice() {
			name += "..."
		}
		if arg.Required {
			fmt.Fprintf(w, " %s", name)
		} else {
			fmt.Fprintf(w, " [%s]", name)
		}
	}
	fmt.Fprintf(w, "\n\n%s\n", command.Help)
	if command.Detail != "" {
		fmt.Fprintf(w, "\n%s\n", strings.TrimSpace(command.Detail))
	}
	if len(command.Positional) > 0 {
		fmt.Fprintln(w, "\nArguments:")
	}
	for _, arg := range command.Positional {
		printRow(w, flagColumn, strings.ToUpper(arg.Name), arg.Help)
	}
}

// printRow prints a name, and text that is wrapped to start at a column.
func printRow(w io.Writer, column int, name, text string) {
	wrapper := comment.Printer{TextPrefix: strings.Repeat(" ", column), TextWidth: 80 - column}
	wrapped := wrapper.Text(&comment.Doc{Content: []comment.Block{&comment.Paragraph{Text: []comment.Text{comment.Plain(text)}}}})
	fmt.Fprintf(w, "  %-*s %s\n", column-3, name, strings.TrimSpace(string(wrapped)))
}

func visibleCommands(app *kong.Application) []*kong.Node {
	return slices.DeleteFunc(slices.Clone(app.Children), func(n *kong.Node) bool { return n.Hidden })
}

// flagsOf returns the visible flags of a command.
func flagsOf(app *kong.Application, command *kong.Node) []*kong.Flag {
	general := []*kong.Flag{app.HelpFlag}
	if command == app.DefaultCmd {
		general = app.Flags
	}
	return slices.DeleteFunc(slices.Concat(command.Flags, general), func(f *kong.Flag) bool { return f.Hidden })
}

// advice returns a hint for a command line that could not be parsed.
func advice(app *kong.Application, args []string) string {
	for _, command := range visibleCommands(app) {
		at := slices.Index(args, command.Name)
		switch {
		case at == 0:
			return "see ipoibd " + command.Name + " --help"
		case at > 0:
			return "put " + command.Name + " first, before the flags"
		case len(args) > 0 && levenshtein.ComputeDistance(args[0], command.Name) <= 2:
			return fmt.Sprintf("did you mean %q?", command.Name)
		}
	}
	return "see ipoibd --help"
}
