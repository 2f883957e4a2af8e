/*
 * Sits underneath the real libibumad. Opening an ib_umad device file yields a
 * SOCK_SEQPACKET connection to the hub, so poll() needs no help; read(), write()
 * and ioctl() are adapted. InfiniBand sysfs paths are redirected into the directory
 * named by SRPD_RIG_HOST.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <rdma/ib_user_mad.h>

#define NEXT(fn) ({ static __typeof__(fn) *p; if (!p) p = dlsym(RTLD_NEXT, #fn); p; })
#define MAX_FD 65536
#define DEV_DIR "/dev/infiniband/"

/* The sysfs files of the rig's own devices. Those of real ones stay where they are. */
#define OUR_DEVICES "/sys/class/infiniband/ibsim"

static struct { int open; uint32_t agents; } files[MAX_FD];

static int is_umad(int fd) { return fd >= 0 && fd < MAX_FD && files[fd].open; }
static int fail(int err) { errno = err; return -1; }
static int starts(const char *s, const char *prefix) { return !strncmp(s, prefix, strlen(prefix)); }

static const char *redirect(const char *path, char buf[PATH_MAX])
{
	const char *node = getenv("SRPD_RIG_HOST");

	if (!node || !(starts(path, OUR_DEVICES) || !strcmp(path, "/sys/class/infiniband") ||
		       starts(path, "/sys/class/infiniband_mad") || starts(path, "/sys/class/scsi_host") ||
		       starts(path, "/sys/module/ib_srp")))
		return path;
	snprintf(buf, PATH_MAX, "%s%s", node, path);
	return buf;
}

static int open_device(const char *name)
{
	struct sockaddr_un sa = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), room = 4 << 20;

	if (fd < 0)
		return -1;
	snprintf(sa.sun_path, sizeof sa.sun_path, "%s/%s", getenv("SRPD_RIG_HOST"), name);
	if (fd >= MAX_FD || connect(fd, (struct sockaddr *)&sa, sizeof sa)) {
		close(fd);
		return fail(ENOENT);
	}
	/* One RMPP transfer is one datagram, which has to fit the send buffer. */
	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
	files[fd].open = 1;
	files[fd].agents = 0;
	return fd;
}

int open(const char *path, int flags, ...)
{
	char buf[PATH_MAX];
	mode_t mode = 0;

	if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {
		va_list ap;
		va_start(ap, flags);
		mode = va_arg(ap, mode_t);
		va_end(ap);
	}
	if (getenv("SRPD_RIG_HOST") && (starts(path, DEV_DIR "umad") || starts(path, DEV_DIR "issm")))
		return open_device(path + strlen(DEV_DIR));
	return NEXT(open)(redirect(path, buf), flags, mode);
}
int open64(const char *, int, ...) __attribute__((alias("open")));

FILE *fopen(const char *path, const char *mode)
{
	char buf[PATH_MAX];
	return NEXT(fopen)(redirect(path, buf), mode);
}

DIR *opendir(const char *path)
{
	char buf[PATH_MAX];
	return NEXT(opendir)(redirect(path, buf));
}

int scandir(const char *path, struct dirent ***list, int (*keep)(const struct dirent *),
	    int (*order)(const struct dirent **, const struct dirent **))
{
	char buf[PATH_MAX];
	return NEXT(scandir)(redirect(path, buf), list, keep, order);
}

int close(int fd)
{
	if (is_umad(fd))
		files[fd].open = 0;
	return NEXT(close)(fd);
}

/* A message too long for the buffer stays queued; its start is returned with ENOSPC. */
ssize_t read(int fd, void *buf, size_t len)
{
	ssize_t n;

	if (!is_umad(fd))
		return NEXT(read)(fd, buf, len);
	n = recv(fd, buf, len, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);
	if (n <= 0)
		return n ? -1 : fail(EIO);
	if ((size_t)n > len)
		return fail(len < sizeof(struct ib_user_mad_hdr) + 256 ? EINVAL : ENOSPC);
	return recv(fd, buf, len, MSG_DONTWAIT);
}

/* A write to ib_umad never gives EAGAIN, even if the file is non-blocking. */
ssize_t write(int fd, const void *buf, size_t len)
{
	struct pollfd room = { .fd = fd, .events = POLLOUT };
	ssize_t n;

	if (!is_umad(fd))
		return NEXT(write)(fd, buf, len);
	while ((n = send(fd, buf, len, MSG_NOSIGNAL)) < 0 && (errno == EAGAIN || errno == EINTR))
		poll(&room, 1, -1);
	return n;
}

/* Agent changes travel in band, as messages shorter than any MAD. */
struct agent_msg { uint8_t add, id, class, rmpp; uint32_t qpn; uint8_t methods[16]; };

static int add_agent(int fd, uint32_t *id, uint32_t qpn, int class, int rmpp, const void *methods)
{
	struct agent_msg m = { .add = 1, .class = class, .rmpp = rmpp, .qpn = qpn };

	/* Stands for another program that has claimed the SA's Report method first. */
	if (getenv("SRPD_RIG_REPORTS_TAKEN") && class == 3 && *(const uint8_t *)methods & 1 << 6)
		return fail(EINVAL);
	while (m.id < 32 && __sync_fetch_and_or(&files[fd].agents, 1u << m.id) & 1u << m.id)
		m.id++;
	if (m.id == 32)
		return fail(ENOMEM);
	memcpy(m.methods, methods, sizeof m.methods);
	*id = m.id;
	return write(fd, &m, sizeof m) < 0 ? -1 : 0;
}

static int drop_agent(int fd, uint32_t id)
{
	struct agent_msg m = { .id = id };

	if (id >= 32 || !(__sync_fetch_and_and(&files[fd].agents, ~(1u << id)) & 1u << id))
		return fail(EINVAL);
	return write(fd, &m, sizeof m) < 0 ? -1 : 0;
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list ap;

	va_start(ap, request);
	void *arg = va_arg(ap, void *);
	va_end(ap);
	struct ib_user_mad_reg_req *r = arg;
	struct ib_user_mad_reg_req2 *r2 = arg;

	if (!is_umad(fd))
		return NEXT(ioctl)(fd, request, arg);
	switch ((uint32_t)request) {
	case IB_USER_MAD_ENABLE_PKEY:
		return 0;
	case IB_USER_MAD_REGISTER_AGENT:
		return add_agent(fd, &r->id, r->qpn, r->mgmt_class, r->rmpp_version, r->method_mask);
	case IB_USER_MAD_REGISTER_AGENT2:
		if (r2->flags) /* user-space RMPP is not modelled */
			return fail(EINVAL);
		return add_agent(fd, &r2->id, r2->qpn, r2->mgmt_class, r2->rmpp_version, r2->method_mask);
	case IB_USER_MAD_UNREGISTER_AGENT:
		return drop_agent(fd, *(uint32_t *)arg);
	}
	return fail(ENOTTY);
}

/* ibsrpdm reports errors only to syslog; show them on stderr instead. */
void openlog(const char *ident, int option, int facility) {}
void __vsyslog_chk(int priority, int flag, const char *fmt, va_list ap) { vfprintf(stderr, fmt, ap); }
void __syslog_chk(int priority, int flag, const char *fmt, ...) {}
