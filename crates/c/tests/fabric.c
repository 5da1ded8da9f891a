/* An endpoint on libfabric's tcp provider writes to itself over loopback, under each kind of address. */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma_heap.h>

#include "check.h"

enum { SIZE = 100000 };

static struct fid_ep *endpoint;
static struct fid_cq *completions;
static fi_addr_t self;

static void open_endpoint(struct fid_domain *domain, struct fi_info *info) {
    struct fid_av *addresses;
    char name[128];
    size_t len = sizeof name;
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_MAP}, &addresses, NULL));
    CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &completions, NULL));
    CHECK(!fi_endpoint(domain, info, &endpoint, NULL) && !fi_ep_bind(endpoint, &addresses->fid, 0));
    CHECK(!fi_ep_bind(endpoint, &completions->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(endpoint));
    CHECK(!fi_getname(&endpoint->fid, name, &len) && fi_av_insert(addresses, name, 1, &self, 0, NULL) == 1);
}

/* Writes a new block of `byte` to `target`, whose keys take `access`. */
static void write_to(rdma_heap_nic *nic, char *target, unsigned access, int byte) {
    rdma_heap_fabric_keys from, to;
    struct fi_cq_entry entry;
    ssize_t result;
    char *source = memset(rdma_heap_alloc(SIZE, 0), byte, SIZE);
    CHECK(!rdma_heap_fabric_register(nic, source, SIZE, 0, &from));
    CHECK(!rdma_heap_fabric_register(nic, target, SIZE, access, &to));
    while ((result = fi_write(endpoint, source, SIZE, from.desc, self, to.remote_addr, to.rkey, NULL)) == -FI_EAGAIN)
        fi_cq_read(completions, NULL, 0);
    CHECK(result == 0);
    while ((result = fi_cq_read(completions, &entry, 1)) == -FI_EAGAIN) continue;
    CHECK(result == 1 && is_filled(target, byte, SIZE));
    rdma_heap_fabric_release(&to);
    rdma_heap_fabric_release(&from);
}

static void a_grant_has_the_address_that_the_mode_asks_for(rdma_heap_nic *nic, int mr_mode) {
    rdma_heap_grant grant;
    char *block = rdma_heap_alloc(SIZE, 0);
    CHECK(!rdma_heap_grant_create(nic, block, SIZE, RDMA_HEAP_REMOTE_READ, &grant) && grant.length == SIZE);
    CHECK(grant.remote_addr == (mr_mode == FI_MR_BASIC ? (uintptr_t)block : 0));
    REFUSED(rdma_heap_detach(nic), EBUSY, "still held");
    CHECK(!rdma_heap_grant_revoke(&grant));
}

/* tcp cannot bind a region, so its refusal shows that it was asked to. */
static void a_provider_that_binds_regions_gets_the_endpoint(struct fid_domain *domain, struct fi_info *real) {
    struct fi_info *info = fi_dupinfo(real);
    rdma_heap_fabric_keys keys;
    rdma_heap_nic *nic;
    char *block = rdma_heap_alloc(SIZE, 0);
    info->domain_attr->mr_mode |= FI_MR_ENDPOINT;
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_FABRIC, .domain = domain, .info = info, .endpoint = (void *)domain), EINVAL, "fid_ep");
    CHECK(!rdma_heap_fabric_attach(domain, info, 0, &nic) && !rdma_heap_fabric_register(nic, block, SIZE, 0, &keys));
    rdma_heap_fabric_release(&keys);
    REFUSED(rdma_heap_fabric_register(nic, block, SIZE, RDMA_HEAP_REMOTE_READ, &keys), EOPNOTSUPP, "`endpoint`");
    CHECK(!rdma_heap_detach(nic) && !ATTACH(&nic, .kind = RDMA_HEAP_FABRIC, .domain = domain, .info = info, .endpoint = endpoint));
    REFUSED(rdma_heap_fabric_register(nic, block, SIZE, RDMA_HEAP_REMOTE_READ, &keys), ENOSYS, "fi_mr_bind");
    CHECK(!rdma_heap_detach(nic));
    fi_freeinfo(info);
}

static void run(int mr_mode) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    rdma_heap_nic *nic;
    rdma_heap_arena *arena;
    rdma_heap_keys keys;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->mr_mode = mr_mode;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->fabric_attr->prov_name = strdup("tcp");
    CHECK(!fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    open_endpoint(domain, info);

    REFUSED(rdma_heap_fabric_attach(domain, info, 4, &nic), EINVAL, "0x4");
    rdma_heap_stats now;
    CHECK(!rdma_heap_fabric_attach(domain, info, RDMA_HEAP_FABRIC_LAZILY, &nic));
    CHECK(!rdma_heap_get_stats(&now, sizeof now) && now.registrations == 0);
    write_to(nic, rdma_heap_alloc(SIZE, 0), RDMA_HEAP_REMOTE_WRITE, 5);
    CHECK(!rdma_heap_detach(nic));
    CHECK(!rdma_heap_fabric_attach(domain, info, RDMA_HEAP_FABRIC_IMPLIED_RIGHTS, &nic) && !rdma_heap_detach(nic));
    a_provider_that_binds_regions_gets_the_endpoint(domain, info);
    CHECK(!ATTACH(&nic, .kind = RDMA_HEAP_FABRIC, .domain = domain, .info = info, .endpoint = endpoint));
    write_to(nic, rdma_heap_alloc(SIZE, 0), RDMA_HEAP_REMOTE_WRITE, 4);
    CHECK(!rdma_heap_detach(nic));
    CHECK(!rdma_heap_fabric_attach(domain, info, 0, &nic) || !puts(rdma_heap_last_error()));
    REFUSED(rdma_heap_register(nic, &keys, 1, 0, &keys), EINVAL, "rdma_heap_fabric_register");

    rdma_heap_arena_options options = {.expose = &nic, .expose_count = 1, .access = RDMA_HEAP_REMOTE_WRITE};
    CHECK(!rdma_heap_arena_create(&options, sizeof options, &arena));
    write_to(nic, (char *)rdma_heap_arena_alloc(arena, 2 * SIZE, 0) + 999, 0, 1);
    write_to(nic, rdma_heap_alloc(SIZE, 0), RDMA_HEAP_REMOTE_WRITE, 2);
    write_to(nic, malloc(SIZE), RDMA_HEAP_REMOTE_WRITE, 3);
    a_grant_has_the_address_that_the_mode_asks_for(nic, mr_mode);
    CHECK(!rdma_heap_detach(nic));
}

int main(void) {
    run(0);
    run(FI_MR_BASIC);
}
