/*
 * Just enough libibverbs for ibsrpdm, which reads the port through it, and for
 * srpd's port events, which come from the hub over a socket. It cannot carry a
 * connection, and must not lie under librdmacm.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <infiniband/verbs.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define NEW(type) ((type *)calloc(1, sizeof(type)))

static struct ibv_device device = { .name = "ibsim0" };

static long port_value(const char *name)
{
	char path[128];
	long v = -1;

	snprintf(path, sizeof path, "/sys/class/infiniband/ibsim0/ports/1/%s", name);
	FILE *f = fopen(path, "r");
	if (f) {
		if (fscanf(f, "%li", &v) != 1)
			v = -1;
		fclose(f);
	}
	return v;
}

struct ibv_device **ibv_get_device_list(int *n)
{
	static struct ibv_device *list[] = { &device, NULL };

	if (n)
		*n = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *d) { return d->name; }

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return 0; }
static int notify_cq(struct ibv_cq *cq, int solicited) { return 0; }

struct ibv_context *ibv_open_device(struct ibv_device *d)
{
	struct sockaddr_un sa = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	struct ibv_context *c;

	snprintf(sa.sun_path, sizeof sa.sun_path, "%s/events0", getenv("SRPD_RIG_HOST"));
	if (connect(fd, (struct sockaddr *)&sa, sizeof sa) || !(c = NEW(struct ibv_context))) {
		close(fd);
		return NULL;
	}
	c->device = d;
	c->async_fd = fd;
	c->ops.post_recv = post_recv;
	c->ops.req_notify_cq = notify_cq;
	return c;
}

int ibv_close_device(struct ibv_context *c)
{
	close(c->async_fd);
	free(c);
	return 0;
}

/* Each message is one byte: the event's type. */
int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *e)
{
	unsigned char type;
	ssize_t n = read(c->async_fd, &type, 1);

	if (n == 0)
		errno = EIO;
	if (n != 1)
		return -1;
	*e = (struct ibv_async_event){ .element.port_num = 1, .event_type = type };
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *e) {}

int ibv_query_port(struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *out)
{
	struct ibv_port_attr *a = (struct ibv_port_attr *)out;

	a->state = port_value("state");
	a->lid = port_value("lid");
	a->sm_lid = port_value("sm_lid");
	return 0;
}

int ibv_query_pkey(struct ibv_context *c, uint8_t port, int index, __be16 *pkey)
{
	char name[32];

	snprintf(name, sizeof name, "pkeys/%d", index);
	long v = port_value(name);
	if (v < 0)
		return -1;
	*pkey = htobe16(v);
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *c, uint8_t port, __be16 want)
{
	__be16 pkey;

	for (int i = 0; !ibv_query_pkey(c, port, i, &pkey); i++)
		if (pkey == want)
			return i;
	return -1;
}

/* ibsrpdm sets up a queue pair for traps, and never uses it. */
struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *arg, struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq *cq = NEW(struct ibv_cq);

	cq->context = c;
	return cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp *qp = NEW(struct ibv_qp);

	qp->context = attr->recv_cq->context;
	return qp;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) { return NEW(struct ibv_comp_channel); }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) { return NEW(struct ibv_pd); }
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) { return NEW(struct ibv_mr); }
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) { return 0; }
int ibv_destroy_qp(struct ibv_qp *p) { free(p); return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *p) { free(p); return 0; }
int ibv_destroy_cq(struct ibv_cq *p) { free(p); return 0; }
int ibv_dealloc_pd(struct ibv_pd *p) { free(p); return 0; }
int ibv_dereg_mr(struct ibv_mr *p) { free(p); return 0; }
