/* Sends a block of the heap, and then one from malloc, with a protection domain of its own.
 *
 *   cc send.c $(pkg-config --cflags --libs rdma-heap libibverbs) -Wl,-rpath,PREFIX/lib -o send
 *   ./send [GID_INDEX]
 *
 * One queue pair on port 1 of the best device sends to itself. On RoCE, give a GID index.
 */
#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma_heap.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORT = 1, SIZE = 256 << 10 };

static void require(int holds, const char *what, const char *why) {
    if (holds) return;
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

#define VERBS(holds) do { int held = !!(holds); require(held, #holds, strerror(errno)); } while (0)
#define HEAP(holds) do { int held = !!(holds); require(held, #holds, rdma_heap_last_error()); } while (0)

/* Two limited members of an InfiniBand partition cannot talk, and index 0 is often such a one. */
static int full_membership(struct ibv_context *context) {
    __be16 key;
    for (int index = 0; !ibv_query_pkey(context, PORT, index, &key); index++)
        if (be16toh(key) > 0x8000) return index;
    return 0;
}

static struct ibv_qp *connect_to_self(struct ibv_pd *pd, struct ibv_cq *cq, int gid_index) {
    struct ibv_qp_init_attr shape = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    struct ibv_port_attr port;
    VERBS(qp && !ibv_query_port(pd->context, PORT, &port));
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .path_mtu = port.active_mtu, .dest_qp_num = qp->qp_num,
        .min_rnr_timer = 12, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7, .pkey_index = full_membership(pd->context),
        .ah_attr = {.dlid = port.lid, .port_num = PORT, .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET,
                    .grh = {.sgid_index = gid_index, .hop_limit = 1}}};
    VERBS(!ibv_query_gid(pd->context, PORT, gid_index, &attr.ah_attr.grh.dgid));
    VERBS(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    VERBS(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    VERBS(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    return qp;
}

/* The same calls serve any memory. */
static void transfer(rdma_heap_nic *nic, struct ibv_qp *qp, const char *from, char *to) {
    rdma_heap_keys source, sink;
    HEAP(!rdma_heap_register(nic, from, SIZE, 0, &source));
    HEAP(!rdma_heap_register(nic, to, SIZE, IBV_ACCESS_LOCAL_WRITE, &sink));

    struct ibv_sge in = {(uintptr_t)to, SIZE, sink.lkey}, out = {(uintptr_t)from, SIZE, source.lkey};
    struct ibv_recv_wr receive = {.sg_list = &in, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    struct ibv_send_wr *bad_send;
    VERBS(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad_send));
    for (int pending = 2; pending > 0;) {
        struct ibv_wc completion = {.status = IBV_WC_SUCCESS};
        int polled = ibv_poll_cq(qp->send_cq, 1, &completion);
        require(polled >= 0 && !completion.status, "transfer", ibv_wc_status_str(completion.status));
        pending -= polled;
    }

    rdma_heap_release(&source);
    rdma_heap_release(&sink);
    require(!memcmp(from, to, SIZE), "transfer", "the bytes differ");
}

static void show(const char *what) {
    rdma_heap_stats stats;
    HEAP(!rdma_heap_get_stats(&stats, sizeof stats));
    printf("%s: registrations so far %llu\n", what, (unsigned long long)stats.registrations_made);
}

int main(int argc, char **argv) {
    char name[IBV_SYSFS_NAME_MAX];
    HEAP(!rdma_heap_best_device(name, sizeof name));
    struct ibv_device **devices = ibv_get_device_list(NULL), **best = devices;
    while (best && *best && strcmp(ibv_get_device_name(*best), name)) best++;
    require(best && *best, name, "the device has just been removed");
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    VERBS((context = ibv_open_device(*best)) && (pd = ibv_alloc_pd(context)));
    VERBS(cq = ibv_create_cq(context, 2, NULL, NULL, 0));
    struct ibv_qp *qp = connect_to_self(pd, cq, argc > 1 ? atoi(argv[1]) : 0);

    rdma_heap_nic *nic;
    HEAP(!rdma_heap_attach(pd, &nic));
    char *inbox = rdma_heap_alloc(SIZE, 0), *ours = rdma_heap_alloc(SIZE, 0), *foreign = malloc(SIZE);
    HEAP(inbox && ours && foreign);
    for (int i = 0; i < 4; i++) transfer(nic, qp, memset(ours, 'a' + i, SIZE), inbox);
    show("4 sends from the heap");
    for (int i = 0; i < 4; i++) transfer(nic, qp, memset(foreign, 'A' + i, SIZE), inbox);
    show("4 sends from malloc");

    free(foreign);
    rdma_heap_free(ours);
    rdma_heap_free(inbox);
    HEAP(!rdma_heap_detach(nic));
    VERBS(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
    ibv_free_device_list(devices);
}
