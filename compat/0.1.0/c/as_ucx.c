/* Built as libuct_ib_released.so, since only a library with a name like UCX's gets views. */
#include <infiniband/verbs.h>

uint32_t lkey_as_ucx(struct ibv_pd *pd, void *addr, size_t length) {
    struct ibv_mr *mr = ibv_reg_mr(pd, addr, length, IBV_ACCESS_LOCAL_WRITE);
    return mr ? mr->lkey : 0;
}
