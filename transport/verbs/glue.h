// What Go cannot call directly: macros, inline functions, unions and linked work requests.
#include <infiniband/ib.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

#define SRPD_BATCH 128

// All that the calls of the data path read and write. Go passes its address as a number, since cgo would check
// a pointer at every call.
struct srpd_queues {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_send_wr sends[SRPD_BATCH];
	struct ibv_recv_wr recvs[SRPD_BATCH];
	struct ibv_sge sges[SRPD_BATCH];
	struct ibv_wc wcs[SRPD_BATCH];
	int err;
};

int srpd_post_send(uintptr_t queues, int n);
int srpd_post_recv(uintptr_t queues, int n);
int srpd_poll(uintptr_t queues);
int srpd_arm(struct ibv_cq *cq);
int srpd_take_cq_event(struct ibv_comp_channel *channel);
struct ibv_mr *srpd_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access);
int srpd_port_is_down(struct ibv_context *context, int port);
int srpd_take_async_event(struct ibv_context *context, int *port);
struct rdma_conn_param *srpd_event_param(struct rdma_cm_event *event);
struct sockaddr *srpd_local_addr(struct rdma_cm_id *id);
uint16_t srpd_address_pkey(struct rdma_cm_id *id);
struct rdma_ib_addr *srpd_ib_addr(struct rdma_cm_id *id);
int srpd_set_path(struct rdma_cm_id *id, void *record);
int srpd_resolve_route_in_kernel(struct rdma_cm_id *id, int timeout_ms);
int srpd_blank(uintptr_t start, size_t length);
int srpd_set_ack_timeout(struct rdma_cm_id *id, uint8_t exponent);
int srpd_connect(struct rdma_cm_id *id, void *data, int length, int retries);
