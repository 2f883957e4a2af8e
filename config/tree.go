package config

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
)

// A node is a TOML value that knows its line, which go-toml's decoder does not pass on.
type node struct {
	key   string
	file  int // Counts the config's files.
	line  int
	kind  unstable.Kind // Every table is a Table and every array an Array, however it was written.
	text  string        // A scalar: a string's content, or anything else as written.
	items []*node       // An array's elements or a table's entries, in the file's order.
}

// maxEntries is far above the number of valid keys, and keeps the search in a table short.
const maxEntries = 256

func (n *node) entry(key string) *node {
	for _, e := range n.items {
		if e.key == key {
			return e
		}
	}
	return nil
}

func (n *node) isTable() bool { return n.kind == unstable.Table }

func (n *node) isTableList() bool {
	return n.kind == unstable.Array && len(n.items) > 0 && n.items[0].isTable()
}

// A lineError is a mistake at a place in a file.
type lineError struct {
	file, line int
	message    string
}

func mistakeAt(line int, message string) *lineError { return &lineError{line: line, message: message} }

func (e *lineError) Error() string { return fmt.Sprintf("%d: %s", e.line, e.message) }

// A treeBuilder turns the parser's expressions into nodes.
type treeBuilder struct {
	parser   unstable.Parser
	lineEnds []int
}

func parseTree(data []byte) (*node, *lineError) {
	var b treeBuilder
	for i, c := range data {
		if c == '\n' {
			b.lineEnds = append(b.lineEnds, i)
		}
	}
	b.parser.Reset(data)
	root := &node{kind: unstable.Table, line: 1}
	table := root
	for b.parser.NextExpression() {
		var err *lineError
		if expr := b.parser.Expression(); expr.Kind == unstable.KeyValue {
			err = b.assign(table, expr)
		} else {
			table, err = b.open(root, expr)
		}
		if err != nil {
			return nil, err
		}
	}
	if b.parser.Error() != nil {
		return nil, b.syntaxError(data)
	}
	return root, nil
}

func (b *treeBuilder) lineAt(offset uint32) int {
	i, _ := slices.BinarySearch(b.lineEnds, int(offset))
	return i + 1
}

// syntaxError quotes the line, since the parser's words alone seldom show the mistake.
func (b *treeBuilder) syntaxError(data []byte) *lineError {
	cause, ok := errors.AsType[*unstable.ParserError](b.parser.Error())
	if !ok {
		return mistakeAt(1, b.parser.Error().Error())
	}
	line := b.lineAt(uint32(len(data)))
	if len(cause.Highlight) > 0 {
		line = b.lineAt(b.parser.Range(cause.Highlight).Offset)
	}
	source := bytes.TrimSpace(bytes.SplitN(data, []byte("\n"), line+1)[line-1])
	message := fmt.Sprintf("not valid TOML at %s: %s", quote(string(source)), cause.Message)
	switch {
	case bytes.ContainsAny(source, "‘’“”"):
		message += `; use plain quotes (")`
	case bytes.ContainsRune(source, '\r'):
		message += "; end each line with LF or CRLF, not CR alone"
	case bytes.ContainsRune(source, '\u00a0'):
		message += "; replace the no-break spaces with plain ones"
	case bytes.ContainsRune(source, '=') && !bytes.ContainsAny(source, `"'`):
		message += `; text, durations and GUIDs go in quotes, as in hold = "10m"`
	}
	return mistakeAt(line, message)
}

// descend follows a dotted key from a table, and returns the entry that it names. A new entry's
// kind is Invalid.
func (b *treeBuilder) descend(n *node, expr *unstable.Node) (*node, *lineError) {
	for parts := expr.Key(); parts.Next(); {
		key, line := string(parts.Node().Data), b.lineAt(parts.Node().Raw.Offset)
		if n.kind == unstable.Array && len(n.items) > 0 {
			n = n.items[len(n.items)-1]
		}
		if n.kind != unstable.Invalid && n.kind != unstable.Table {
			return nil, redefined(n, line)
		}
		n.kind = unstable.Table
		next := n.entry(key)
		if next == nil {
			if len(n.items) == maxEntries {
				return nil, mistakeAt(line, fmt.Sprintf("more than %d keys in one table", maxEntries))
			}
			next = &node{key: key, line: line}
			n.items = append(n.items, next)
		}
		n = next
	}
	return n, nil
}

func redefined(n *node, line int) *lineError {
	return mistakeAt(line, fmt.Sprintf("%s is already set on line %d", quote(n.key), n.line))
}

func (b *treeBuilder) keyLine(expr *unstable.Node) int {
	parts := expr.Key()
	parts.Next()
	return b.lineAt(parts.Node().Raw.Offset)
}

// open handles a [table] or [[table]] header, and returns the table that the next keys belong to.
func (b *treeBuilder) open(root *node, header *unstable.Node) (*node, *lineError) {
	n, err := b.descend(root, header)
	switch {
	case err != nil:
		return nil, err
	case header.Kind == unstable.Table && n.kind == unstable.Invalid:
		n.kind = unstable.Table
		return n, nil
	case header.Kind == unstable.ArrayTable && (n.kind == unstable.Invalid || n.kind == unstable.Array):
		table := &node{key: n.key, line: b.keyLine(header), kind: unstable.Table}
		n.kind, n.items = unstable.Array, append(n.items, table)
		return table, nil
	}
	return nil, redefined(n, b.keyLine(header))
}

func (b *treeBuilder) assign(table *node, pair *unstable.Node) *lineError {
	n, err := b.descend(table, pair)
	if err != nil {
		return err
	}
	if n.kind != unstable.Invalid {
		return redefined(n, b.keyLine(pair))
	}
	return b.fill(n, pair.Value())
}

func (b *treeBuilder) fill(n *node, value *unstable.Node) *lineError {
	n.kind = value.Kind
	switch value.Kind {
	case unstable.InlineTable:
		n.kind = unstable.Table
		for pairs := value.Children(); pairs.Next(); {
			if err := b.assign(n, pairs.Node()); err != nil {
				return err
			}
		}
	case unstable.Array:
		for elements := value.Children(); elements.Next(); {
			item := &node{key: n.key, line: n.line}
			if raw := elements.Node().Raw; raw.Length > 0 {
				item.line = b.lineAt(raw.Offset)
			}
			if err := b.fill(item, elements.Node()); err != nil {
				return err
			}
			n.items = append(n.items, item)
		}
	default:
		n.text = string(value.Data)
	}
	return nil
}

// checkTOML has the last word on the rules of TOML that the tree does not enforce.
func checkTOML(data []byte) *lineError {
	var document map[string]any
	err := toml.Unmarshal(data, &document)
	if err == nil {
		return nil
	}
	line := 1
	if placed, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ = placed.Position()
	}
	return mistakeAt(line, err.Error())
}
