package compat

// JSON keys are listed by where a user meets them, so that Go's names for them are free to change.

import (
	"cmp"
	"go/ast"
	"go/constant"
	"go/types"
	"path/filepath"
	"reflect"
	"strings"
)

const statusRoute = "GET /v1/status"

// routes lists the calls of route(mux, method, path, call) in the control package.
func (m *module) routes() (entries []string, err error) {
	files, info, err := m.check("srpd/internal/control")
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		for call := range nodes[*ast.CallExpr](file) {
			if f, ok := call.Fun.(*ast.Ident); ok && f.Name == "route" {
				route := constant.StringVal(info.Types[call.Args[1]].Value) + " " + constant.StringVal(info.Types[call.Args[2]].Value)
				bodies := info.Instances[f].TypeArgs
				entries = append(entries, "route "+route)
				entries = append(entries, document(route+" request", bodies.At(0))...)
				entries = append(entries, document(route+" reply", bodies.At(1))...)
			}
		}
	}
	failure, err := m.exportedType("srpd/internal/control", "Error")
	if err != nil {
		return nil, err
	}
	return append(entries, document("failure", failure)...), nil
}

// printed lists what --json prints, under the name of the command's file.
func (m *module) printed() (entries []string, err error) {
	files, info, err := m.check("srpd/cmd/srpd")
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		command := strings.TrimSuffix(filepath.Base(m.files.File(file.Pos()).Name()), ".go")
		for f := range nodes[*ast.Ident](file) {
			if use, ok := info.Instances[f]; ok && (f.Name == "showResult" || f.Name == "encodeResult") {
				if _, generic := use.TypeArgs.At(0).(*types.TypeParam); !generic {
					entries = append(entries, document("srpd "+command, use.TypeArgs.At(0))...)
				}
			}
		}
	}
	return entries, nil
}

func (m *module) stored() ([]string, error) {
	state, err := m.exportedType("srpd/internal/state", "State")
	if err != nil {
		return nil, err
	}
	return document("state.json", state), nil
}

func (m *module) exportedType(path, name string) (types.Type, error) {
	p, err := m.importer.Import(path)
	if err != nil {
		return nil, err
	}
	return p.Scope().Lookup(name).Type(), nil
}

func document(place string, t types.Type) []string {
	if t.String() == "srpd/internal/control.Status" && !strings.HasPrefix(place, statusRoute) {
		return []string{"json " + place + " is that of " + statusRoute}
	}
	return keys("json "+place+" $", t)
}

// keys lists every value under a JSON path, with its kind.
func keys(path string, t types.Type) (entries []string) {
	if text, _, _ := types.LookupFieldOrMethod(t, true, nil, "MarshalText"); text != nil {
		return []string{path + " string"}
	}
	switch t := t.Underlying().(type) {
	case *types.Pointer:
		return keys(path, t.Elem())
	case *types.Slice:
		return keys(path+"[]", t.Elem())
	case *types.Array:
		return keys(path+"[]", t.Elem())
	case *types.Map:
		return keys(path+".*", t.Elem())
	case *types.Struct:
		for i := range t.NumFields() {
			f := t.Field(i)
			name, options, _ := strings.Cut(reflect.StructTag(t.Tag(i)).Get("json"), ",")
			if f.Embedded() && name == "" {
				entries = append(entries, keys(path, f.Type())...)
			} else if f.Exported() && name != "-" {
				key := path + "." + cmp.Or(name, f.Name())
				if strings.Contains(options, "omit") {
					key += "?"
				}
				entries = append(entries, keys(key, f.Type())...)
			}
		}
		return entries
	case *types.Basic:
		if t.Info()&types.IsInteger != 0 {
			return []string{path + " integer"}
		}
	}
	return []string{path + " " + t.Underlying().String()}
}
