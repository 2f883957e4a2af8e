package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"

	"golang.org/x/sys/unix"
)

// Why a Client could not reach the daemon.
var (
	ErrNoDaemon    = errors.New("the daemon is not running")
	ErrNoPrivilege = errors.New("only root may talk to the daemon")
)

// A Client is the Service of a daemon in another process. It keeps no connection between calls.
type Client struct {
	socket  string
	anyUser bool
	http    http.Client
}

var _ Service = (*Client)(nil)

// NewClient does not connect; each call does.
func NewClient(socket string) *Client {
	c := &Client{socket: socket}
	c.http.Transport = &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return c.dial(ctx) },
	}
	return c
}

func (c *Client) dial(ctx context.Context) (net.Conn, error) {
	if err := checkSocketPath(c.socket); err != nil {
		return nil, &Error{CodeInvalid, err.Error()}
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	if err == nil {
		// The daemon would hang up on us without a word.
		if daemon, err := peerOf(conn.(*net.UnixConn)); c.anyUser || err != nil || os.Geteuid() == 0 || int(daemon.Uid) == os.Geteuid() {
			return conn, nil
		}
		conn.Close()
		err = fs.ErrPermission
	}
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ECONNREFUSED):
		return nil, fmt.Errorf(`%w: nothing listens on %s; start it with "systemctl start srpd" or "srpd daemon"`, ErrNoDaemon, c.socket)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w on %s: run this command with sudo", ErrNoPrivilege, c.socket)
	}
	return nil, err
}

// Status implements Service.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return read(c, func(c *Client) (Status, error) { return roundTrip[Status](ctx, c, http.MethodGet, "/v1/status", nil) })
}

// read turns to the read-only socket, for a user who may not use the other.
func read[Result any](c *Client, call func(*Client) (Result, error)) (Result, error) {
	result, err := call(c)
	if !errors.Is(err, ErrNoPrivilege) {
		return result, err
	}
	public := NewClient(readOnlySocket(c.socket))
	public.anyUser = true
	if _, statErr := os.Stat(public.socket); statErr != nil {
		return result, err
	}
	return call(public)
}

// Login implements Service.
func (c *Client) Login(ctx context.Context, req LoginRequest) (LoginResult, error) {
	return post[LoginResult](ctx, c, "/v1/login", req)
}

// Logout implements Service.
func (c *Client) Logout(ctx context.Context, req LogoutRequest) (LogoutResult, error) {
	return post[LogoutResult](ctx, c, "/v1/logout", req)
}

// Rescan implements Service.
func (c *Client) Rescan(ctx context.Context, req RescanRequest) (StatusResult, error) {
	return post[StatusResult](ctx, c, "/v1/rescan", req)
}

// SetPath implements Service.
func (c *Client) SetPath(ctx context.Context, req PathRequest) (StatusResult, error) {
	return post[StatusResult](ctx, c, "/v1/path", req)
}

// Acknowledge implements Service.
func (c *Client) Acknowledge(ctx context.Context, req DeviceRequest) (DeviceResult, error) {
	return post[DeviceResult](ctx, c, "/v1/acknowledge", req)
}

// Accept implements Service.
func (c *Client) Accept(ctx context.Context, req AcceptRequest) (DeviceResult, error) {
	return post[DeviceResult](ctx, c, "/v1/accept", req)
}

func post[Result, Request any](ctx context.Context, c *Client, path string, req Request) (result Result, err error) {
	body, err := json.Marshal(req)
	if err != nil {
		return result, err
	}
	return roundTrip[Result](ctx, c, http.MethodPost, path, body)
}

func roundTrip[Result any](ctx context.Context, c *Client, method, path string, body []byte) (result Result, err error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://srpd"+path, bytes.NewReader(body))
	if err != nil {
		return result, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := c.http.Do(req)
	if err != nil {
		return result, c.explain(err)
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if err != nil {
		return result, c.explain(err)
	}
	if resp.StatusCode == http.StatusOK && json.Unmarshal(answer, &result) == nil {
		return result, nil
	}
	if failure := new(Error); json.Unmarshal(answer, failure) == nil && failure.Code != "" {
		return result, failure
	}
	return result, fmt.Errorf("what listens on %s does not speak srpd's API: it answered %q", c.socket, resp.Status)
}

func (c *Client) explain(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		err = wrapper.Err // The URL is made up, and would only confuse.
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the daemon on %s does not answer: %w", c.socket, err)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return errors.New("the daemon stopped before it answered; repeating the command is safe")
	}
	return err
}
