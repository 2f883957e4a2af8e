/*
 * Sits over the real libibverbs and librdmacm, and works in the folder
 * SRPD_RIG_ADAPTER. While a file there is named after ibv_dereg_mr or
 * ibv_destroy_qp, that call fails as on an adapter that is being reset; while one
 * is named after rdma_destroy_id, that call waits. Refusals, and each queue
 * pair's ACK timeout, are appended to the file "log".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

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

int rdma_destroy_id(struct rdma_cm_id *id)
{
	while (refused(__func__, 0))
		usleep(100000);
	return ((__typeof__(rdma_destroy_id) *)dlsym(RTLD_NEXT, __func__))(id);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_TIMEOUT)
		record("timeout", attr->timeout);
	return NEXT(ibv_modify_qp)(qp, attr, mask);
}
