package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

const maxRequestBytes = 64 << 10

// Health is the answer of the health route.
type Health struct {
	Version string `json:"version"`
}

// ReadOnlyHandler serves the routes that change nothing, and send nothing to a target.
func ReadOnlyHandler(r Reader) http.Handler {
	return readRoutes(r, "this socket is read-only, and has no route %.80q")
}

func readRoutes(r Reader, noRoute string) *http.ServeMux {
	mux, probe := http.NewServeMux(), NewProbe(r.Status)
	route(mux, http.MethodGet, "/v1/status", noRequest(r.Status))
	route(mux, http.MethodGet, "/v1/health", noRequest(func(ctx context.Context) (Health, error) {
		status, err := probe.Status(ctx)
		return Health{status.Version}, err
	}))
	route(mux, http.MethodPost, "/v1/show", r.Show)
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		reply(w, http.StatusNotFound, &Error{CodeNotFound, fmt.Sprintf(noRoute, r.URL.Path)})
	})
	return mux
}

// Handler serves the API. Every failure is answered with an Error.
func Handler(s Service) http.Handler {
	mux := readRoutes(s, "this daemon has no route %.80q; its API is under /v1")
	route(mux, http.MethodPost, "/v1/login", s.Login)
	route(mux, http.MethodPost, "/v1/logout", s.Logout)
	route(mux, http.MethodPost, "/v1/rescan", s.Rescan)
	route(mux, http.MethodPost, "/v1/reload", func(ctx context.Context, req ReloadRequest) (ReloadResult, error) {
		if req.DryRun {
			return s.PreviewReload(ctx)
		}
		return s.Reload(ctx)
	})
	route(mux, http.MethodPost, "/v1/path", s.SetPath)
	route(mux, http.MethodPost, "/v1/detach", s.Detach)
	route(mux, http.MethodPost, "/v1/attach", s.Attach)
	route(mux, http.MethodPost, "/v1/trace", s.Trace)
	route(mux, http.MethodPost, "/v1/acknowledge", s.Acknowledge)
	route(mux, http.MethodPost, "/v1/accept", s.Accept)
	route(mux, http.MethodPost, "/v1/reservation", s.Reservation)
	route(mux, http.MethodPost, "/v1/inspect", s.Inspect)
	return mux
}

func noRequest[Result any](call func(context.Context) (Result, error)) func(context.Context, struct{}) (Result, error) {
	return func(ctx context.Context, _ struct{}) (Result, error) { return call(ctx) }
}

func route[Request, Result any](mux *http.ServeMux, method, path string, call func(context.Context, Request) (Result, error)) {
	mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != method {
			w.Header().Set("Allow", method)
			reply(w, http.StatusMethodNotAllowed, &Error{CodeInvalid, path + " takes " + method})
			return
		}
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequestBytes))
		if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			reply(w, http.StatusRequestEntityTooLarge, &Error{CodeInvalid, fmt.Sprintf("the request is larger than %d KiB", maxRequestBytes>>10)})
			return
		}
		var req Request
		if err == nil {
			err = decodeRequest(body, &req)
		}
		if err != nil {
			reply(w, http.StatusBadRequest, &Error{CodeInvalid, "bad request: " + err.Error()})
			return
		}
		result, err := call(r.Context(), req)
		if err != nil {
			failure := &Error{CodeFailed, err.Error()}
			if known, ok := errors.AsType[*Error](err); ok {
				failure.Code = known.Code
			}
			reply(w, failure.Code.httpStatus(), failure)
			return
		}
		reply(w, http.StatusOK, result)
	})
}

// decodeRequest refuses unknown fields: a misspelt "read_only" must not give a writable disk.
func decodeRequest[Request any](body []byte, req *Request) error {
	if body = bytes.TrimSpace(body); len(body) == 0 {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(req); err != nil {
		return err
	}
	if decoder.InputOffset() != int64(len(body)) {
		return errors.New("more follows the JSON object")
	}
	return nil
}

func (c Code) httpStatus() int {
	switch c {
	case CodeInvalid:
		return http.StatusBadRequest
	case CodeNotFound:
		return http.StatusNotFound
	case CodeBusy, CodeConflict:
		return http.StatusConflict
	case CodeUnsupported:
		return http.StatusNotImplemented
	}
	return http.StatusInternalServerError
}

func reply[Body any](w http.ResponseWriter, status int, body Body) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only if the caller has gone.
}
