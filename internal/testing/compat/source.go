package compat

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A module is srpd's source, with the compiler's view of its packages.
type module struct {
	files    *token.FileSet
	listed   map[string]listedPackage
	importer types.Importer
}

type listedPackage struct {
	ImportPath, Name, Dir, Export string
	GoFiles                       []string
}

func (p listedPackage) public() bool {
	return strings.HasPrefix(p.ImportPath, "srpd/") && p.Name != "main" && !strings.Contains(p.ImportPath+"/", "/internal/")
}

// Source lists the exported Go API, the control routes, the JSON keys and the config keys.
func Source() ([]string, error) {
	m, err := loadModule()
	if err != nil {
		return nil, err
	}
	var all []string
	for _, list := range []func() ([]string, error){m.api, m.routes, m.printed, m.stored, m.configKeys} {
		entries, err := list()
		if err != nil {
			return nil, err
		}
		all = append(all, entries...)
	}
	return all, nil
}

func loadModule() (*module, error) {
	var stderr bytes.Buffer
	list := exec.Command("go", "list", "-export", "-deps", "-json=ImportPath,Name,Dir,Export,GoFiles", "srpd/...")
	list.Stderr = &stderr
	out, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w: %s", err, &stderr)
	}
	m := &module{files: token.NewFileSet(), listed: map[string]listedPackage{}}
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p listedPackage
		if err := decoder.Decode(&p); err != nil {
			return nil, err
		}
		m.listed[p.ImportPath] = p
		if p.public() {
			// go test repeats a cached result unless the test itself has looked at what changed.
			_, _ = os.ReadDir(p.Dir)
			_, _ = os.ReadDir(filepath.Dir(p.Dir))
		}
	}
	m.importer = importer.ForCompiler(m.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(m.listed[path].Export) })
	return m, nil
}

// check reads a package from source, for what it does not export.
func (m *module) check(path string) ([]*ast.File, *types.Info, error) {
	var files []*ast.File
	for _, name := range m.listed[path].GoFiles {
		file, err := parser.ParseFile(m.files, filepath.Join(m.listed[path].Dir, name), nil, 0)
		if err != nil {
			return nil, nil, err
		}
		files = append(files, file)
	}
	info := &types.Info{Types: map[ast.Expr]types.TypeAndValue{}, Instances: map[*ast.Ident]types.Instance{}}
	_, err := (&types.Config{Importer: m.importer}).Check(path, m.files, files, info)
	return files, info, err
}

// configKeys lists the strings in the config package's lists of keys, by which it accepts or refuses one.
func (m *module) configKeys() (entries []string, err error) {
	places := map[string]string{
		"topKeys": "top", "discoveryKeys": "discovery", "optionKeys": "defaults-or-target", "targetTableKeys": "target",
		"targetKeys": "target-string", "ruleKeys": "rule", "ruleOptionKeys": "rule-option",
	}
	files, _, err := m.check("srpd/config")
	for _, file := range files {
		for spec := range nodes[*ast.ValueSpec](file) {
			if place := places[spec.Names[0].Name]; place != "" {
				for literal := range nodes[*ast.BasicLit](spec) {
					entries = append(entries, fmt.Sprintf("config %s %s", place, strings.Trim(literal.Value, `"`)))
				}
			}
		}
	}
	return entries, err
}

func nodes[Node ast.Node](root ast.Node) iter.Seq[Node] {
	return func(yield func(Node) bool) {
		for n := range ast.Preorder(root) {
			if n, ok := n.(Node); ok && !yield(n) {
				return
			}
		}
	}
}
