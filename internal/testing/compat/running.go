package compat

// What is listed by asking the code itself.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"srpd/internal/control"
	"srpd/internal/metrics"
	"srpd/transport/ports"
)

// Commands lists cmd and all below it, with their aliases and flags.
func Commands(cmd *cobra.Command) []string {
	name := cmd.CommandPath()
	entries := []string{"command " + name}
	for _, alias := range cmd.Aliases {
		entries = append(entries, "command "+name+" alias "+alias)
	}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		entries = append(entries, fmt.Sprintf("flag %s --%s %s default %q", name, f.Name, f.Value.Type(), f.DefValue))
		if f.Shorthand != "" {
			entries = append(entries, fmt.Sprintf("flag %s -%s is --%s", name, f.Shorthand, f.Name))
		}
	})
	for _, child := range cmd.Commands() {
		entries = append(entries, Commands(child)...)
	}
	return entries
}

var (
	typeLine   = regexp.MustCompile(`(?m)^# TYPE (\w+) (\w+)\n\w+(.*)`)
	labelName  = regexp.MustCompile(`(\w+)="`)
	libraryOwn = regexp.MustCompile(`^srpd_(go|process)_`)
)

// Metrics lists the names, kinds and labels in a scrape of a daemon that has one of everything. It
// makes that daemon's sysfs in dir.
func Metrics(dir string) (entries []string, err error) {
	port := filepath.Join(dir, "devices/hca/ports/1")
	err = errors.Join(
		os.MkdirAll(filepath.Join(port, "counters"), 0o755),
		os.MkdirAll(filepath.Join(dir, "class/infiniband"), 0o755),
		os.Symlink("../../devices/hca", filepath.Join(dir, "class/infiniband/hca")),
		os.WriteFile(filepath.Join(port, "state"), []byte("4: ACTIVE\n"), 0o644),
		os.WriteFile(filepath.Join(port, "counters/symbol_error"), []byte("1\n"), 0o644))
	if err != nil {
		return nil, err
	}
	var status control.Status
	populate(reflect.ValueOf(&status).Elem())
	scrape := httptest.NewRecorder()
	metrics.Handler(func(context.Context) (control.Status, error) { return status, nil }, ports.Sysfs(dir)).
		ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for _, m := range typeLine.FindAllStringSubmatch(scrape.Body.String(), -1) {
		if libraryOwn.MatchString(m[1]) {
			continue
		}
		entries = append(entries, strings.Join([]string{"metric", m[1], m[2]}, " "))
		for _, label := range labelName.FindAllStringSubmatch(m[3], -1) {
			entries = append(entries, "metric "+m[1]+" label "+label[1])
		}
	}
	return entries, nil
}

// populate leaves nothing empty, so that a series which depends on a field appears.
func populate(v reflect.Value) {
	switch kind := v.Kind(); {
	case !v.CanSet():
	case kind == reflect.Struct:
		for i := range v.NumField() {
			populate(v.Field(i))
		}
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		populate(v.Elem())
	case kind == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		populate(v.Index(0))
	case kind == reflect.Map:
		key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		populate(key)
		populate(value)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(key, value)
	case kind == reflect.String:
		v.SetString("x")
	case kind == reflect.Bool:
		v.SetBool(true)
	case v.CanInt() || v.CanUint() || v.CanFloat():
		v.Set(reflect.ValueOf(1).Convert(v.Type()))
	}
}
