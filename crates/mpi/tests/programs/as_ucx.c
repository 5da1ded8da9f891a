/* Built as libuct_ib_test.so, so that views.c can make requests that seem to come from UCX. */
#include <infiniband/verbs.h>

struct ibv_mr *as_ucx(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned flags) {
    /* `volatile` rules out a tail call, which would hide this library. */
    struct ibv_mr *volatile mr = ibv_reg_mr_iova2(pd, addr, length, iova, flags);
    return mr;
}
