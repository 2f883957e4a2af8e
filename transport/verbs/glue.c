#include "glue.h"

#include <string.h>
#include <sys/mman.h>

// Without this, libibverbs keeps the objects of an adapter that has been removed.
__attribute__((constructor)) static void free_objects_of_removed_adapters(void)
{
	setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
}

// The two post functions chain n requests, and return how many were posted.
int srpd_post_send(uintptr_t queues, int n)
{
	struct srpd_queues *q = (void *)queues;
	struct ibv_send_wr *wrs = q->sends, *bad = wrs;

	for (int i = 0; i < n; i++) {
		wrs[i].next = i + 1 < n ? &wrs[i + 1] : NULL;
		wrs[i].sg_list = &q->sges[i];
		wrs[i].num_sge = 1;
		wrs[i].opcode = IBV_WR_SEND;
	}
	q->err = ibv_post_send(q->qp, wrs, &bad);
	// Soft-RoCE queues everything and may then fail to ring the doorbell, naming no request.
	return q->err && bad ? bad - wrs : n;
}

int srpd_post_recv(uintptr_t queues, int n)
{
	struct srpd_queues *q = (void *)queues;
	struct ibv_recv_wr *wrs = q->recvs, *bad = wrs;

	for (int i = 0; i < n; i++) {
		wrs[i].next = i + 1 < n ? &wrs[i + 1] : NULL;
		wrs[i].sg_list = &q->sges[i];
		wrs[i].num_sge = 1;
	}
	q->err = ibv_post_recv(q->qp, wrs, &bad);
	return q->err && bad ? bad - wrs : n;
}

int srpd_poll(uintptr_t queues)
{
	struct srpd_queues *q = (void *)queues;

	return ibv_poll_cq(q->cq, SRPD_BATCH, q->wcs);
}

int srpd_arm(struct ibv_cq *cq) { return ibv_req_notify_cq(cq, 0); }

int srpd_take_cq_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;

	if (ibv_get_cq_event(channel, &cq, &context))
		return -1;
	ibv_ack_cq_events(cq, 1);
	return 0;
}

struct ibv_mr *srpd_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr(pd, addr, length, access);
}

int srpd_port_is_down(struct ibv_context *context, int port)
{
	struct ibv_port_attr attr;

	return ibv_query_port(context, port, &attr) || attr.state != IBV_PORT_ACTIVE;
}

// Returns the event's type, or -1.
int srpd_take_async_event(struct ibv_context *context, int *port)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(context, &event))
		return -1;
	*port = event.element.port_num;
	ibv_ack_async_event(&event);
	return event.event_type;
}

struct rdma_conn_param *srpd_event_param(struct rdma_cm_event *event) { return &event->param.conn; }

struct sockaddr *srpd_local_addr(struct rdma_cm_id *id) { return rdma_get_local_addr(id); }

uint16_t srpd_address_pkey(struct rdma_cm_id *id) { return be16toh(id->route.addr.addr.ibaddr.pkey); }

struct rdma_ib_addr *srpd_ib_addr(struct rdma_cm_id *id) { return &id->route.addr.addr.ibaddr; }

int srpd_set_path(struct rdma_cm_id *id, void *record)
{
	struct ibv_path_data path = { .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL };

	memcpy(&path.path, record, sizeof path.path);
	return rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof path);
}

// rdma_resolve_route asks ibacm first, on RoCE too, unless the adapter is iWARP. It has no switch for
// that, and reads nothing else of the adapter.
int srpd_resolve_route_in_kernel(struct rdma_cm_id *id, int timeout_ms)
{
	struct ibv_context *real = id->verbs, context = *real;
	struct ibv_device device = *real->device;
	int rc;

	device.transport_type = IBV_TRANSPORT_IWARP;
	context.device = &device;
	id->verbs = &context;
	rc = rdma_resolve_route(id, timeout_ms);
	id->verbs = real;
	return rc;
}

int srpd_blank(uintptr_t start, size_t length)
{
	return mmap((void *)start, length, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED;
}

int srpd_set_ack_timeout(struct rdma_cm_id *id, uint8_t exponent)
{
	return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &exponent, sizeof exponent);
}

int srpd_connect(struct rdma_cm_id *id, void *data, int length, int retries)
{
	struct rdma_conn_param param = {
		.private_data = data,
		.private_data_len = length,
		// With none, the target could not fetch the data of a write.
		.responder_resources = 4,
		.flow_control = 1,
		.retry_count = retries,
		.rnr_retry_count = 7,
	};

	return rdma_connect(id, &param);
}
