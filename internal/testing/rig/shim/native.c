/*
 * Sits over the real librdmacm, where no kernel can carry a native InfiniBand
 * login. It refuses what the kernel would refuse of an AF_IB connection, appends
 * the bytes it was given to the file SRPD_RIG_NATIVE_LOG, and sends the same
 * login by IP to the IPv4 address and port in SRPD_RIG_NATIVE_DEST.
 *
 * If set, SRPD_RIG_NATIVE_ASTRAY is the GID of a local port that is on another
 * fabric, and SRPD_RIG_NATIVE_ACM_PKEY the partition that ibacm answers for.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>

#define NEXT(fn) ((__typeof__(fn) *)dlsym(RTLD_NEXT, #fn))

/* The context of an ID that was asked for in the InfiniBand port space. */
static char native;
/* The partition of the latest login. */
static __be16 pkey;

static void record(const char *what, const void *bytes, size_t length)
{
	FILE *f = fopen(getenv("SRPD_RIG_NATIVE_LOG"), "ae");

	if (!f)
		abort();
	fprintf(f, "%s ", what);
	for (size_t i = 0; i < length; i++)
		fprintf(f, "%02x", ((const unsigned char *)bytes)[i]);
	fputc('\n', f);
	fclose(f);
}

static int refuse(const char *why)
{
	fprintf(stderr, "rig: refused a native login: %s\n", why);
	errno = EINVAL;
	return -1;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, enum rdma_port_space space)
{
	if (space != RDMA_PS_IB)
		return refuse("the port space is not RDMA_PS_IB");
	if (context)
		return refuse("this shim needs the ID's context for itself");
	return NEXT(rdma_create_id)(channel, id, &native, RDMA_PS_TCP);
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src, struct sockaddr *dst, int timeout_ms)
{
	struct sockaddr_ib *from = (struct sockaddr_ib *)src, *to = (struct sockaddr_ib *)dst;
	struct sockaddr_in ip = { .sin_family = AF_INET };
	const char *astray = getenv("SRPD_RIG_NATIVE_ASTRAY");
	struct in6_addr gid;
	char host[16];
	unsigned short port;

	if (id->context != &native || to->sib_family != AF_IB || (from && from->sib_family != AF_IB))
		return refuse("an address is not AF_IB");
	if (from && (from->sib_sid || from->sib_sid_mask))
		return refuse("the source has a service ID");
	if (from && from->sib_pkey != to->sib_pkey)
		return refuse("the kernel would use the source's P_Key, which differs");
	record("source", from, from ? sizeof *from : 0);
	record("destination", to, sizeof *to);
	if (from && astray && inet_pton(AF_INET6, astray, &gid) == 1 && !memcmp(&gid, &from->sib_addr, sizeof gid)) {
		errno = EHOSTUNREACH;
		return -1;
	}
	pkey = to->sib_pkey;

	if (sscanf(getenv("SRPD_RIG_NATIVE_DEST"), "%15[^:]:%hu", host, &port) != 2 || !inet_aton(host, &ip.sin_addr))
		abort();
	ip.sin_port = htons(port);
	return NEXT(rdma_resolve_addr)(id, NULL, (struct sockaddr *)&ip, timeout_ms);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	const char *acm = getenv("SRPD_RIG_NATIVE_ACM_PKEY");
	int rc = NEXT(rdma_get_cm_event)(channel, event);

	if (!rc && (*event)->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
		(*event)->id->route.path_rec->pkey = acm ? htons(strtoul(acm, NULL, 16)) : pkey;
	return rc;
}

/* An IP header takes 36 of a request's 92 private bytes, so that form of SRP_LOGIN_REQ is shorter. */
int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	const unsigned char *in = param->private_data;
	unsigned char out[56] = { 0 };
	struct rdma_conn_param by_ip = *param;

	if (param->private_data_len != 64 || in[0] != 0)
		return refuse("the private data is not a 64-byte SRP_LOGIN_REQ");
	record("request", in, 64);
	memcpy(out, in + 8, 8);	       /* Tag. */
	memcpy(out + 8, in + 24, 3);   /* Buffer formats and flags. */
	memcpy(out + 12, in + 16, 4);  /* Largest information unit. */
	memcpy(out + 16, in + 32, 32); /* Initiator and target port IDs. */
	memcpy(out + 48, in + 28, 2);  /* Offset of immediate data. */
	by_ip.private_data = out;
	by_ip.private_data_len = sizeof out;
	return NEXT(rdma_connect)(id, &by_ip);
}
