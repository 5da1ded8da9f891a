#include <infiniband/verbs.h>

struct ibv_mr *as_ucx(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned flags);
struct ibv_pd *domain_as_mpi(struct ibv_context *device);
int as_mpi(int (*work)(void));
