/* A grant gets a registration of its own on a libfabric domain, though the MPI library stands in front of libibverbs.
 * One rank, off RDMA as for views.c, with the provider's cache off. */
#include <rdma/fi_domain.h>

#include "pools.h"

enum { SIZE = 4096, GRANTS = 4 };

int main(int argc, char **argv) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    rdma_heap_nic *nic;
    rdma_heap_grant grants[GRANTS];
    CHECK(!MPI_Init(&argc, &argv));
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) && !fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(!fi_domain(fabric, info, &domain, NULL) && !rdma_heap_fabric_attach(domain, info, RDMA_HEAP_FABRIC_LAZILY, &nic));
    long before = kernel_registrations();
    for (int i = 0; i < GRANTS; i++) {
        CHECK(!rdma_heap_grant_create(nic, take(SIZE), SIZE, RDMA_HEAP_REMOTE_READ, &grants[i]));
        for (int other = 0; other < i; other++) CHECK(grants[i].rkey != grants[other].rkey);
    }
    CHECK(kernel_registrations() == before + GRANTS);
    for (int i = 0; i < GRANTS; i++) CHECK(!rdma_heap_grant_revoke(&grants[i]));
    MPI_Finalize();
}
