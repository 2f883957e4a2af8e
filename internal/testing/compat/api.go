package compat

import (
	"cmp"
	"fmt"
	"go/types"
	"strings"
)

// An apiLister spells types as a caller sees them: with no parameter names, and by its public alias if
// a type lives in an internal package.
type apiLister struct {
	aliases map[*types.TypeName]*types.TypeName
	entries []string
}

func (m *module) api() ([]string, error) {
	l := apiLister{aliases: map[*types.TypeName]*types.TypeName{}}
	var exported []types.Object
	for path, listed := range m.listed {
		if !listed.public() {
			continue
		}
		p, err := m.importer.Import(path)
		if err != nil {
			return nil, err
		}
		for _, name := range p.Scope().Names() {
			if o := p.Scope().Lookup(name); o.Exported() {
				exported = append(exported, o)
			}
		}
	}
	for _, o := range exported {
		alias, isType := o.(*types.TypeName)
		if named, ok := types.Unalias(o.Type()).(*types.Named); isType && ok && strings.Contains(named.String(), "/internal/") {
			l.aliases[named.Obj()] = alias
		}
	}
	for _, o := range exported {
		l.object(o)
	}
	return l.entries, nil
}

func (l *apiLister) add(name, kind, detail string) {
	l.entries = append(l.entries, strings.TrimSpace(fmt.Sprintf("go %s %s %s", name, kind, detail)))
}

func qualified(o types.Object) string {
	if o.Pkg() == nil {
		return o.Name()
	}
	return strings.TrimPrefix(o.Pkg().Path(), "srpd/") + "." + o.Name()
}

func (l *apiLister) object(o types.Object) {
	switch name := qualified(o); o := o.(type) {
	case *types.Const:
		l.add(name, "const", l.spell(o.Type())+" = "+o.Val().ExactString())
	case *types.Var:
		l.add(name, "var", l.spell(o.Type()))
	case *types.Func:
		l.add(name, "is", l.spell(o.Type()))
	case *types.TypeName:
		l.namedType(name, o.Type())
	}
}

func (l *apiLister) namedType(name string, t types.Type) {
	if s, ok := t.Underlying().(*types.Struct); ok {
		l.add(name, "type", "struct")
		l.fields(name, s)
	} else {
		// An interface is one entry, since a new method breaks those who implement it.
		l.add(name, "type", l.spell(t.Underlying()))
	}
	onValue := types.NewMethodSet(t)
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if o := method.Obj(); o.Exported() {
			kind := "method"
			if onValue.Lookup(o.Pkg(), o.Name()) == nil {
				kind = "pointer-method"
			}
			l.add(name+"."+o.Name(), kind, l.spell(o.Type()))
		}
	}
}

// fields includes the promoted ones.
func (l *apiLister) fields(name string, s *types.Struct) {
	for f := range s.Fields() {
		if f.Exported() {
			l.add(name+"."+f.Name(), "field", l.spell(f.Type()))
		}
		if inner, ok := f.Type().Underlying().(*types.Struct); ok && f.Embedded() {
			l.fields(name, inner)
		}
	}
}

func (l *apiLister) spell(t types.Type) string {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		var args []string
		for arg := range t.TypeArgs().Types() {
			args = append(args, l.spell(arg))
		}
		name := qualified(cmp.Or(l.aliases[t.Obj()], t.Obj()))
		if len(args) > 0 {
			name += "[" + strings.Join(args, ", ") + "]"
		}
		return name
	case *types.Pointer:
		return "*" + l.spell(t.Elem())
	case *types.Slice:
		return "[]" + l.spell(t.Elem())
	case *types.Array:
		return fmt.Sprintf("[%d]%s", t.Len(), l.spell(t.Elem()))
	case *types.Map:
		return "map[" + l.spell(t.Key()) + "]" + l.spell(t.Elem())
	case *types.Signature:
		params := l.tuple(t.Params())
		if t.Variadic() {
			params += "..."
		}
		return strings.TrimSuffix("func("+params+") ("+l.tuple(t.Results())+")", " ()")
	case *types.Interface:
		var methods []string
		for method := range t.Methods() {
			methods = append(methods, method.Name()+strings.TrimPrefix(l.spell(method.Type()), "func"))
		}
		return "interface{" + strings.Join(methods, "; ") + "}"
	default:
		return t.String()
	}
}

func (l *apiLister) tuple(t *types.Tuple) string {
	var all []string
	for v := range t.Variables() {
		all = append(all, l.spell(v.Type()))
	}
	return strings.Join(all, ", ")
}
