/* Grants, by registration and by window, with a peer's real writes. Runs in the guest. */
#include <infiniband/verbs.h>
#include <rdma_heap.h>
#include <unistd.h>

#include "check.h"

#define SIZE 1000

static struct ibv_pd *pd;
static rdma_heap_nic *nic;

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .timeout = 18, .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}}};
    CHECK(!ibv_query_gid(pd->context, 1, 1, &attr.ah_attr.grh.dgid));
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                        IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Writes SIZE times `byte` over a new connection, `shift` bytes into a grant, and returns the status. */
static enum ibv_wc_status peer_writes(rdma_heap_grant grant, int shift, int byte) {
    struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *near = ibv_create_qp(pd, &init), *far = ibv_create_qp(pd, &init);
    CHECK(near && far);
    connect_to(near, far);
    connect_to(far, near);

    rdma_heap_keys keys;
    char *source = memset(rdma_heap_alloc(SIZE, 0), byte, SIZE);
    CHECK(!rdma_heap_register(nic, source, SIZE, 0, &keys));
    struct ibv_sge sge = {(uintptr_t)source, SIZE, keys.lkey};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {grant.remote_addr + shift, grant.rkey}};
    struct ibv_wc wc;
    CHECK(!ibv_post_send(near, &wr, &bad));
    while (ibv_poll_cq(cq, 1, &wc) == 0) usleep(100);
    rdma_heap_release(&keys);
    rdma_heap_free(source);
    CHECK(!ibv_destroy_qp(near) && !ibv_destroy_qp(far) && !ibv_destroy_cq(cq));
    return wc.status;
}

/* `memory` has room for a byte on each side of the grant. */
static void access_is_exact_and_ends(char *memory, int registrations) {
    rdma_heap_grant grant, told;
    char *bytes = (char *)memset(memory, 0, SIZE + 2) + 1;
    long before = kernel_registrations();
    CHECK(!rdma_heap_grant_create(nic, bytes, SIZE, RDMA_HEAP_REMOTE_WRITE, &grant) && grant.length == SIZE);
    CHECK(kernel_registrations() == before + registrations);
    CHECK(peer_writes(told = grant, 0, 1) == IBV_WC_SUCCESS);
    if (registrations) CHECK(peer_writes(told, -1, 2) == IBV_WC_REM_ACCESS_ERR);
    if (registrations) CHECK(peer_writes(told, 1, 2) == IBV_WC_REM_ACCESS_ERR);
    REFUSED(rdma_heap_detach(nic), EBUSY, "still held");
    CHECK(!rdma_heap_grant_revoke(&grant) && !grant.hold && !rdma_heap_grant_revoke(&grant));
    CHECK(peer_writes(told, 0, 3) == IBV_WC_REM_ACCESS_ERR);

    CHECK(!rdma_heap_grant_create(nic, bytes, SIZE, RDMA_HEAP_REMOTE_READ, &grant));
    CHECK(peer_writes(grant, 0, 4) == IBV_WC_REM_ACCESS_ERR && !rdma_heap_grant_revoke(&grant));
    CHECK(is_filled(bytes, 1, SIZE) && !bytes[-1] && !bytes[SIZE]);
}

static void bad_input_is_refused(void) {
    static const char constant[] = "read-only";
    rdma_heap_grant grant;
    char *block = rdma_heap_alloc(64, 0);
    REFUSED(rdma_heap_grant_create(NULL, block, 64, RDMA_HEAP_REMOTE_READ, &grant), EINVAL, "`nic`");
    REFUSED(rdma_heap_grant_create(nic, block, 64, RDMA_HEAP_REMOTE_READ, NULL), EINVAL, "`grant`");
    REFUSED(rdma_heap_grant_create(nic, block, 64, RDMA_HEAP_LOCAL_WRITE, &grant), EINVAL, "gives peers nothing");
    REFUSED(rdma_heap_grant_create(nic, block, 64, IBV_ACCESS_MW_BIND, &grant), EINVAL, "0x10");
    REFUSED(rdma_heap_grant_create(nic, NULL, 64, RDMA_HEAP_REMOTE_READ, &grant), EINVAL, "pointer");
    REFUSED(rdma_heap_grant_create(nic, block, SIZE_MAX, RDMA_HEAP_REMOTE_READ, &grant), EINVAL, "length");
    REFUSED(rdma_heap_grant_create(nic, block, 1024 * MIB, RDMA_HEAP_REMOTE_READ, &grant), EFAULT, "length");
    REFUSED(rdma_heap_grant_create(nic, constant, 4, RDMA_HEAP_REMOTE_WRITE, &grant), EINVAL, "read-only");
    CHECK(!rdma_heap_grant_revoke(&grant) && !rdma_heap_grant_revoke(NULL));
    CHECK(!rdma_heap_grant_create(nic, constant, 4, RDMA_HEAP_REMOTE_READ, &grant) && !rdma_heap_grant_revoke(&grant));
    CHECK(!rdma_heap_grant_create(nic, NULL, 0, RDMA_HEAP_REMOTE_READ, &grant) && !rdma_heap_grant_revoke(&grant));
}

static void a_nic_that_is_opened_by_name_can_expose_the_heap(void) {
    rdma_heap_keys keys;
    char *block = rdma_heap_alloc(SIZE, 0);
    REFUSED(ATTACH(&nic, .name = "rxe9"), ENODEV, "rxe0, rxe1");
    for (int exposed = 0; exposed <= 1; exposed++) {
        CHECK(!ATTACH(&nic, .name = exposed ? "rxe1" : NULL, .expose_heap = exposed * RDMA_HEAP_REMOTE_WRITE));
        pd = rdma_heap_pd(nic);
        CHECK(!strcmp(ibv_get_device_name(pd->context->device), exposed ? "rxe1" : "rxe0"));
        CHECK(!rdma_heap_register(nic, block, SIZE, 0, &keys));
        rdma_heap_grant told = {.remote_addr = (uintptr_t)block, .rkey = keys.rkey};
        CHECK(peer_writes(told, 0, 5) == (exposed ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR));
        rdma_heap_release(&keys);
        CHECK(!rdma_heap_detach(nic) && pinned() == 0);
    }
    CHECK(is_filled(block, 5, SIZE));
}

int main(void) {
    pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    REFUSED(ATTACH(&nic, .pd = pd, .flags = RDMA_HEAP_ATTACH_WINDOWS), EOPNOTSUPP, "bounds");
    unsigned combined = RDMA_HEAP_ATTACH_UNBOUNDED_WINDOWS | RDMA_HEAP_ATTACH_RELAXED_ORDERING;
    for (int windows = 0; windows <= 1; windows++) {
        CHECK(!ATTACH(&nic, .pd = pd, .flags = windows ? combined : 0));
        access_is_exact_and_ends(rdma_heap_alloc(SIZE + 2, 0), !windows);
        access_is_exact_and_ends(malloc(SIZE + 2), 1);
        bad_input_is_refused();
        CHECK(!rdma_heap_detach(nic) && pinned() == 0);
    }
    CHECK(!ibv_dealloc_pd(pd));
    a_nic_that_is_opened_by_name_can_expose_the_heap();
}
