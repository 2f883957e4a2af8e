package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"

	"srpd/internal/control"
	"srpd/internal/metrics"
	"srpd/transport/ports"
)

// A dashboardQuery is PromQL, with the legend that names its series.
type dashboardQuery struct{ Expr, LegendFormat string }

// dashboardQueries has Grafana's variables filled in.
func dashboardQueries(t *testing.T) (all []dashboardQuery) {
	var dashboard struct {
		Panels     []struct{ Targets []dashboardQuery }
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	if err := json.Unmarshal([]byte(readSource(t, "../../deploy/grafana.json")), &dashboard); err != nil {
		t.Fatal(err)
	}
	for _, panel := range dashboard.Panels {
		all = append(all, panel.Targets...)
	}
	for _, variable := range dashboard.Templating.List {
		if m := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(variable.Query); m != nil {
			all = append(all, dashboardQuery{m[1], "{{" + m[2] + "}}"})
		} else if variable.Type == "query" {
			t.Errorf("cannot check %s", variable.Query)
		}
	}
	if len(all) == 0 {
		t.Fatal("the dashboard has no query")
	}
	for i := range all {
		all[i].Expr = strings.NewReplacer("$__rate_interval", "1m", "$instance", ".*", "$device", ".*").Replace(all[i].Expr)
	}
	return all
}

func TestDashboardNamesWhatALiveDaemonGives(t *testing.T) {
	s := startSimulation(t, "[defaults]\nexport = 'socket'\n[[lun]]\ntarget = 'a'\nnumber = 0\nalias = 'db'")
	if _, err := s.daemon.Login(t.Context(), control.LoginRequest{Target: s.spec(0), Name: "a"}); err != nil {
		t.Fatal(err)
	}
	scrape := httptest.NewRecorder()
	metrics.Handler(s.daemon.Status, ports.Sysfs(t.TempDir())).ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	labelsOf := map[string][]string{}
	for _, series := range regexp.MustCompile(`(?m)^(srpd_\w+)(.*)`).FindAllStringSubmatch(scrape.Body.String(), -1) {
		labelsOf[series[1]] = slices.Concat(labelsOf[series[1]], []string{"instance"}, groups(`(\w+)="`, series[2]))
	}
	for _, q := range dashboardQueries(t) {
		names := groups(`(\w+)\{`, q.Expr)
		if len(names) == 0 || len(names) != strings.Count(q.Expr, "srpd_") {
			t.Errorf("cannot tell the metrics of %s", q.Expr)
		}
		for _, name := range names {
			for _, label := range slices.Concat(groups(`(\w+)(?:=|=~|!=)"`, q.Expr), groups(`\{\{(\w+)}}`, q.LegendFormat)) {
				if !slices.Contains(labelsOf[name], label) {
					t.Errorf("%s: the daemon gives no %s with the label %s", q.Expr, name, label)
				}
			}
		}
	}
}

// groups gives the first group of each match.
func groups(pattern, text string) (all []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		all = append(all, m[1])
	}
	return all
}
