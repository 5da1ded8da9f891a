/* On a libfabric domain with atomics, which MPICH asks for, messages get views and explicit registrations keys of
 * their own. One rank, off RDMA as for views.c, which sends to itself. */
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "as_ucx.h"
#include "pools.h"

/* Debian's libfabric lacks it, but a program that looks finds ours. */
int fi_fabric2(struct fi_info *info, struct fid_fabric **fabric, uint64_t flags, void *context);

enum { SIZE = 256 << 10, BLOCKS = 6 };

static struct fid_domain *domain;
static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t self;

static int open_endpoint(void) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_av *addresses;
    char name[64];
    size_t len = sizeof name;
    hints->caps = FI_MSG | FI_RMA | FI_ATOMIC;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) && !fi_fabric2(info, &fabric, 0, NULL));
    CHECK(!fi_domain(fabric, info, &domain, NULL) && !fi_endpoint(domain, info, &endpoint, NULL));
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){0}, &addresses, NULL) && !fi_ep_bind(endpoint, &addresses->fid, 0));
    CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){0}, &queue, NULL) && !fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    CHECK(!fi_enable(endpoint) && !fi_getname(&endpoint->fid, name, &len) && fi_av_insert(addresses, name, 1, &self, 0, NULL) == 1);
    return 0;
}

static void transfer(char *from, char *to, int byte) {
    struct fi_cq_entry done;
    CHECK(!fi_recv(endpoint, to, SIZE, NULL, FI_ADDR_UNSPEC, NULL));
    while (fi_send(endpoint, memset(from, byte, SIZE), SIZE, NULL, self, NULL) == -FI_EAGAIN) fi_cq_read(queue, NULL, 0);
    for (int left = 2; left > 0;) {
        ssize_t count = fi_cq_read(queue, &done, 1);
        CHECK(count == 1 || count == -FI_EAGAIN);
        left -= count == 1;
    }
    CHECK(is_filled(to, byte, SIZE));
}

static void other_memory_is_still_cached(void) {
    static char other[SIZE];
    struct iovec part = {other, SIZE};
    struct fi_mr_attr attr = {.mr_iov = &part, .iov_count = 1, .access = FI_REMOTE_WRITE};
    struct fid_mr *region;
    long before = kernel_registrations();
    CHECK(!fi_mr_reg(domain, other, SIZE, attr.access, 0, 0, 0, &region, NULL) && !fi_close(&region->fid));
    CHECK(!fi_mr_regv(domain, &part, 1, attr.access, 0, 0, 0, &region, NULL) && !fi_close(&region->fid));
    CHECK(!fi_mr_regattr(domain, &attr, 0, &region) && !fi_close(&region->fid));
    CHECK(kernel_registrations() == before + 1);
}

int main(int argc, char **argv) {
    char *blocks[BLOCKS];
    struct fid_mr *regions[BLOCKS];
    CHECK(!MPI_Init(&argc, &argv));
    as_mpi(open_endpoint);
    for (int i = 0; i < BLOCKS; i++) blocks[i] = take(SIZE);
    transfer(blocks[0], blocks[1], 1);
    long before = kernel_registrations();
    for (int i = 2; i < BLOCKS; i += 2) transfer(blocks[i], blocks[i + 1], i);
    CHECK(kernel_registrations() == before);
    /* The provider's cache now has a view of each block, and all have one key. */
    for (int i = 0; i < BLOCKS; i++) {
        struct iovec part = {blocks[i], SIZE};
        struct fi_mr_attr attr = {.mr_iov = &part, .iov_count = 1, .access = FI_REMOTE_WRITE};
        CHECK(!(i % 3 == 0 ? fi_mr_reg(domain, blocks[i], SIZE, attr.access, 0, 0, 0, &regions[i], NULL)
                : i % 3 == 1 ? fi_mr_regv(domain, &part, 1, attr.access, 0, 0, 0, &regions[i], NULL)
                             : fi_mr_regattr(domain, &attr, 0, &regions[i])));
        for (int other = 0; other < i; other++) CHECK(fi_mr_key(regions[i]) != fi_mr_key(regions[other]));
    }
    CHECK(kernel_registrations() == before + BLOCKS);
    other_memory_is_still_cached();
    MPI_Finalize();
}
