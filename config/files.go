package config

// A config is the main file, each conf.d/*.toml beside it, and the rules file that one of them names.

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"srpd/internal/text"
)

const (
	dropInDir    = "conf.d"
	maxFileBytes = 8 << 20 // Holds MaxTargets with MaxPaths each.
)

// A File is one that a config was read from.
type File struct {
	Path string
	Data []byte
}

// Sources is all that a config was read from, so that Parse can make it again.
type Sources struct {
	// TOML has the main file, and then those of conf.d by name.
	TOML  []File
	Rules File // Zero if there is no rules_file.
}

// A Place is a line of a config. File is empty for the main file, and otherwise starts at its folder.
type Place struct {
	File string
	Line int
}

func (p Place) String() string {
	if p.File == "" {
		return fmt.Sprintf("line %d", p.Line)
	}
	return fmt.Sprintf("line %d of %s", p.Line, p.File)
}

// Load reads and checks a config. The error has a line for each mistake, with its place. It wraps
// fs.ErrNotExist only if the main file is missing.
func Load(path string) (*Config, error) {
	f, err := os.Open(path)
	var data []byte
	if err == nil {
		data, err = readAll(f, maxFileBytes)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, withoutPath(err))
	}
	return loadWith(File{path, data})
}

// LoadOptional takes a main file that is missing for an empty one. A dangling link is a mistake.
func LoadOptional(path string) (c *Config, missing bool, err error) {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		c, err = loadWith(File{Path: path})
		return c, true, err
	}
	c, err = Load(path)
	return c, false, err
}

func loadWith(main File) (*Config, error) {
	dropIns, err := DropIns(main.Path)
	if err != nil {
		return nil, err
	}
	files, total := []File{main}, len(main.Data)
	for _, path := range dropIns {
		data, err := readRegular(path, maxFileBytes)
		if err != nil {
			return nil, fmt.Errorf("read %s: %v", path, withoutPath(err))
		}
		total += len(data)
		if total > maxFileBytes {
			return nil, fmt.Errorf("read %s: the files together are larger than %d MiB", path, maxFileBytes>>20)
		}
		files = append(files, File{path, data})
	}
	return decodeFiles(files, readRules)
}

// Parse makes a config again from its Sources, and reads no file.
func Parse(s Sources) (*Config, error) {
	if len(s.TOML) == 0 {
		return nil, errors.New("the config has no file")
	}
	return decodeFiles(s.TOML, func(string) ([]byte, error) { return s.Rules.Data, nil })
}

// DropIns lists the files of conf.d that go with a main file. Hidden ones belong to editors.
func DropIns(main string) (paths []string, _ error) {
	dir := filepath.Join(filepath.Dir(main), dropInDir)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read %s: %v", dir, withoutPath(err))
	}
	entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		return strings.HasPrefix(e.Name(), ".") || !strings.EqualFold(filepath.Ext(e.Name()), ".toml")
	})
	for _, e := range entries {
		paths = append(paths, filepath.Join(dir, e.Name()))
	}
	return paths, nil
}

func readRegular(path string, limitBytes int) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0) // A pipe would wait for a writer.
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err == nil && !info.Mode().IsRegular() {
		_ = f.Close()
		return nil, errors.New("it is not a regular file")
	}
	return readAll(f, limitBytes)
}

// readAll closes f.
func readAll(f *os.File, limitBytes int) ([]byte, error) {
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, int64(limitBytes)+1))
	if len(data) > limitBytes {
		return nil, fmt.Errorf("the file is larger than %d MiB", limitBytes>>20)
	}
	return data, err
}

func withoutPath(err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return cause.Err
	}
	return err
}

// parseFile gives a file's tree, in which every node knows the file.
func (d *decoder) parseFile(index int) *node {
	data := text.Decode(d.files[index].Data)
	root, mistake := parseTree(data)
	if mistake != nil {
		mistake.file = index
		d.mistakes = append(d.mistakes, mistake)
		return nil
	}
	root.setFile(index)
	return root
}

func (n *node) setFile(index int) {
	n.file = index
	for _, item := range n.items {
		item.setFile(index)
	}
}

// merge adds a later file's entries to a table. No file overrides another, so their order decides nothing.
func (d *decoder) merge(table, later *node) {
	for _, n := range later.items {
		switch earlier := table.entry(n.key); {
		case earlier == nil && len(table.items) >= maxEntries:
			d.fail(n, "more than %d keys in one table", maxEntries)
		case earlier == nil:
			table.items = append(table.items, n)
		case earlier.isTable() && n.isTable():
			d.merge(earlier, n)
		case earlier.isTableList() && n.isTableList():
			earlier.items = append(earlier.items, n.items...)
		default:
			d.fail(n, "%s is already set on %s", quote(n.key), d.seenAt(earlier, n))
		}
	}
}

func (d *decoder) place(n *node) Place {
	if n.file == 0 {
		return Place{Line: n.line}
	}
	return Place{filepath.Join(dropInDir, filepath.Base(d.files[n.file].Path)), n.line}
}

// seenAt says where an earlier node is, in a message about n.
func (d *decoder) seenAt(earlier, n *node) Place {
	if earlier.file == n.file {
		return Place{Line: earlier.line}
	}
	return Place{d.files[earlier.file].Path, earlier.line}
}
