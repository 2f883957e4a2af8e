/*
 * Sits over the real libibverbs and librdmacm, and works in the folder
 * SRPD_RIG_ADAPTER. While a file there is named after ibv_dereg_mr or
 * ibv_destroy_qp, that call fails as on an adapter that is being reset; while one
 * is named after rdma_destroy_id, that call waits; while one is named after an
 * adapter, its registrations of memory wait; while one is named after
 * rdma_get_cm_event, a bond fails over before each event. All these, and each
 * queue pair's ACK timeout, are appended to the file "log".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#undef ibv_reg_mr

#define NEXT(fn) ((__typeof__(fn) *)dlvsym(RTLD_NEXT, #fn, "IBVERBS_1.1"))

static char *in_folder(char path[PATH_MAX], const char *name)
{
	snprintf(path, PATH_MAX, "%s/%s", getenv("SRPD_RIG_ADAPTER"), name);
	return path;
}

static void record(const char *what, int number)
{
	char path[PATH_MAX];
	FILE *f = fopen(in_folder(path, "log"), "ae");

	if (!f)
		abort();
	fprintf(f, "%s %d\n", what, number);
	fclose(f);
}

static int refused(const char *call, int handle)
{
	char path[PATH_MAX];

	if (access(in_folder(path, call), F_OK))
		return 0;
	record(call, handle);
	return 1;
}

int ibv_dereg_mr(struct ibv_mr *mr) { return refused(__func__, mr->handle) ? EBUSY : NEXT(ibv_dereg_mr)(mr); }

int ibv_destroy_qp(struct ibv_qp *qp) { return refused(__func__, qp->handle) ? EBUSY : NEXT(ibv_destroy_qp)(qp); }

static void hang(const char *name)
{
	while (refused(name, 0))
		usleep(100000);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	hang(pd->context->device->name);
	return NEXT(ibv_reg_mr)(pd, addr, length, access);
}

/* The header's ibv_reg_mr calls this if its flags are not constant. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	hang(pd->context->device->name);
	return ((__typeof__(ibv_reg_mr_iova2) *)dlsym(RTLD_NEXT, __func__))(pd, addr, length, iova, access);
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	hang(__func__);
	return ((__typeof__(rdma_destroy_id) *)dlsym(RTLD_NEXT, __func__))(id);
}

static struct rdma_cm_event failover = { .event = RDMA_CM_EVENT_ADDR_CHANGE };

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	static char told[1 << 16]; /* By file descriptor. */
	struct pollfd pending = { .fd = channel->fd, .events = POLLIN };
	char *done = &told[channel->fd % sizeof told];

	*done = !*done && poll(&pending, 1, 0) == 1 && refused(__func__, 0);
	if (!*done)
		return ((__typeof__(rdma_get_cm_event) *)dlsym(RTLD_NEXT, __func__))(channel, event);
	*event = &failover;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	return event == &failover ? 0 : ((__typeof__(rdma_ack_cm_event) *)dlsym(RTLD_NEXT, __func__))(event);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_TIMEOUT)
		record("timeout", attr->timeout);
	return NEXT(ibv_modify_qp)(qp, attr, mask);
}
