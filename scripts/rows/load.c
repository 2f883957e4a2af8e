/*
 * Sends direct I/O to devices in turn, and prints the requests a second and the median and longest
 * wait. It costs the guest far fewer instructions than fio.
 *
 *   load KIND KIB DEPTH COUNT DEVICE...
 *
 * KIND is read, write, mix (70% reads), flush (a write and an fdatasync), discard (once), or sparse
 * or paced (reads with a pause between them, whose rate is that of the median one).
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/fs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const struct kind {
	const char *name;
	int writes_in_ten, pause_us;
	bool flush, discard;
} kinds[] = {
	{ "read" },
	{ "write", .writes_in_ten = 10 },
	{ "mix", .writes_in_ten = 3 },
	{ "flush", .writes_in_ten = 10, .flush = true },
	{ "discard", .discard = true },
	{ "sparse", .pause_us = 300000 },
	{ "paced", .pause_us = 100000 },
};

struct job {
	struct kind kind;
	unsigned long bytes, device_bytes;
	int depth, count, devices, *fds;
};

static double now_us(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void discard(const struct job *job)
{
	unsigned long range[2] = { 0, job->bytes };
	double began = now_us(), took;

	if (ioctl(job->fds[0], BLKDISCARD, range))
		err(1, "discard");
	took = now_us() - began;
	printf("%.4f in %.0f us\n", 1e6 / took, took);
}

static void submit(const struct job *job, aio_context_t context, int number, long slot, char *data)
{
	struct iocb request = {
		.aio_data = slot,
		.aio_fildes = job->fds[number % job->devices],
		.aio_lio_opcode = random() % 10 < job->kind.writes_in_ten ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD,
		.aio_buf = (long)data + slot * job->bytes,
		.aio_nbytes = job->bytes,
		.aio_offset = number / job->devices * 7919L % (job->device_bytes / job->bytes) * job->bytes,
	}, *list = &request;

	if (syscall(SYS_io_submit, context, 1, &list) != 1)
		err(1, "io_submit");
}

static void transfer(const struct job *job)
{
	double sent_at[job->depth], *waits = calloc(job->count, sizeof *waits), began = now_us(), took, median;
	char *data = aligned_alloc(4096, job->depth * job->bytes);
	aio_context_t context = 0;

	for (unsigned long i = 0; i < job->depth * job->bytes; i += 512)
		*(long *)(data + i) = random() ^ (long)began;
	if (syscall(SYS_io_setup, job->depth, &context))
		err(1, "io_setup");
	began = now_us();
	for (int sent = 0, done = 0; done < job->count;) {
		struct io_event event = { .data = sent };

		if (sent >= job->depth) {
			if (syscall(SYS_io_getevents, context, 1, 1, &event, NULL) != 1 || event.res != job->bytes)
				errx(1, "I/O error");
			if (job->kind.flush && fdatasync(job->fds[done % job->devices]))
				err(1, "fdatasync");
			waits[done++] = now_us() - sent_at[event.data];
		}
		if (sent < job->count) {
			if (job->kind.pause_us)
				usleep(job->kind.pause_us);
			sent_at[event.data] = now_us();
			submit(job, context, sent++, event.data, data);
		}
	}
	took = now_us() - began;
	qsort(waits, job->count, sizeof *waits, compare);
	median = waits[job->count / 2];
	printf("%.1f a second, median %.0f us, longest %.0f\n",
	       job->kind.pause_us ? 1e6 / median : job->count * 1e6 / took, median, waits[job->count - 1]);
}

int main(int argc, char **argv)
{
	int fds[argc];
	struct job job = { .devices = argc - 5, .fds = fds };

	if (job.devices < 1)
		errx(2, "usage: load KIND KIB DEPTH COUNT DEVICE...");
	for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
		if (!strcmp(argv[1], kinds[i].name))
			job.kind = kinds[i];
	job.bytes = atol(argv[2]) << 10;
	job.depth = atoi(argv[3]);
	job.count = atoi(argv[4]);
	if (!job.kind.name || !job.bytes || job.depth < 1 || job.count < job.depth)
		errx(2, "unknown kind, or a size, depth or count out of range");
	for (int i = 0; i < job.devices; i++) {
		fds[i] = open(argv[5 + i], (job.kind.writes_in_ten || job.kind.discard ? O_RDWR : O_RDONLY) | O_DIRECT);
		if (fds[i] < 0 || ioctl(fds[i], BLKGETSIZE64, &job.device_bytes))
			err(1, "%s", argv[5 + i]);
	}
	if (job.kind.discard)
		discard(&job);
	else
		transfer(&job);
}
