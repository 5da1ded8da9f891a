/* A stand-in for libibverbs, with what Soft-RoCE cannot show. It makes no transfers, but `reach` gives the bytes
 * that one would move.
 *
 * Like mlx5 in rdma-core 32, it fills whole structs whatever size it is told, and its own are longer than
 * any release's yet. Its port has GIDs of several network namespaces, as a shared NIC's does, and is a limited
 * member of its first partition. The variable VERBS_STAND_IN names one more habit. */

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { GROWTH = 512 };

static struct ibv_device devices[] = {
    {.name = "smi0"}, {.name = "down0"}, {.name = "host0"}, {.name = "nic_10"}, {.name = "nic_2"}};
static struct ibv_device *list[] = {&devices[0], &devices[1], &devices[2], &devices[3], &devices[4], NULL};

/* The partition that the last queue pair was put in. */
int last_pkey_index = -1;

static int has_habit(const char *name)
{
    const char *habit = getenv("VERBS_STAND_IN");
    return habit && !strcmp(habit, name);
}

static void fill(void *to, const void *from, size_t size)
{
    memset(mempcpy(to, from, size), 0xA5, GROWTH);
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    fill(attr, &(struct ibv_device_attr_ex){.odp_caps.general_caps = IBV_ODP_SUPPORT}, sizeof *attr);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    fill(attr, &(struct ibv_device_attr){.max_mr_size = 1 << 30, .max_mr = 77, .phys_port_cnt = 1}, sizeof *attr);
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *attr)
{
    struct ibv_port_attr port = {.state = strcmp(context->device->name, "down0") ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                                 .gid_tbl_len = 3, .pkey_tbl_len = 4, .link_layer = IBV_LINK_LAYER_ETHERNET};
    fill(attr, &port, sizeof port);
    return 0;
}

/* The first two are other namespaces': one's interface has the index of one here, and the other's has not.
 * host0 has only those. */
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t most,
                             uint32_t flags, size_t size)
{
    const char *addresses[] = {"::ffff:192.0.2.201", "::ffff:192.0.2.202", "::ffff:127.0.0.1"};
    struct ibv_gid_entry table[3];
    for (int i = 0; i < 3; i++) {
        table[i] = (struct ibv_gid_entry){.gid_index = i, .port_num = 1, .gid_type = IBV_GID_TYPE_ROCE_V2,
                                          .ndev_ifindex = i == 1 ? 1 << 30 : if_nametoindex("lo")};
        inet_pton(AF_INET6, addresses[i], &table[i].gid);
    }
    fill(entries, table, sizeof table);
    return strcmp(context->device->name, "host0") ? 3 : 2;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    *count = sizeof devices / sizeof *devices;
    return list;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    const uint16_t table[] = {0x7fff, 0x8000, 0x8003, 0xffff};
    return *key = htons(table[index] & (has_habit("limited member") ? 0x7fff : 0xffff)), 0;
}

/* The library has a call for each that the provider lacks, which always fails. */
static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    return has_habit("no windows") ? (errno = EOPNOTSUPP, NULL) : calloc(1, sizeof(struct ibv_mw));
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind) { return EIO; }
static int dealloc_mw(struct ibv_mw *mw) { return free(mw), 0; }

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct verbs_context *whole = malloc(sizeof *whole);
    *whole = (struct verbs_context){.query_device_ex = query_device_ex, .sz = sizeof *whole,
                                    .context = {.device = device, .abi_compat = __VERBS_ABI_IS_EXTENDED,
                                                .ops = {.alloc_mw = alloc_mw, .bind_mw = bind_mw, .dealloc_mw = dealloc_mw}}};
    return &whole->context;
}

int ibv_close_device(struct ibv_context *context)
{
    free(verbs_get_ctx(context));
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return memcpy(malloc(sizeof(struct ibv_pd)), &(struct ibv_pd){context}, sizeof(struct ibv_pd));
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    free(pd);
    return 0;
}

void ibv_free_device_list(struct ibv_device **devices) {}
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) { abort(); }

/* By key. No key is used twice. */
static struct region { struct ibv_mr mr; char *bytes; unsigned access; } regions[1024];
static _Atomic unsigned last_key;
_Atomic int live_regions;

static struct ibv_mr *add_region(uint64_t iova, size_t len, char *bytes, unsigned access)
{
    if (has_habit("no registrations") || (has_habit("relaxed only") && !(access & IBV_ACCESS_RELAXED_ORDERING)))
        return errno = EOPNOTSUPP, NULL;
    unsigned key = ++last_key;
    if (key >= sizeof regions / sizeof *regions) abort();
    regions[key] = (struct region){{.addr = (void *)iova, .length = len, .lkey = key, .rkey = key}, bytes, access};
    live_regions++;
    return &regions[key].mr;
}

/* Where a transfer would find its bytes, or NULL if it would fail, or the region is not of a dma-buf. */
char *reach(unsigned key, char *address, size_t len, unsigned access)
{
    struct region *it = &regions[key];
    char *start = it->mr.addr;
    int is_allowed = start <= address && address + len <= start + it->mr.length && !(access & ~it->access);
    return it->bytes && is_allowed ? it->bytes + (address - start) : NULL;
}

/* The kernel cannot pin a GPU's memory without a module for that. On demand, it does not try. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access)
{
    char *page = (char *)start - (size_t)start % getpagesize();
    if (!(access & IBV_ACCESS_ON_DEMAND) && !has_habit("peermem") && madvise(page, 1, MADV_POPULATE_READ))
        return errno = EFAULT, NULL;
    return add_region(iova, len, NULL, access);
}

/* The rules are those of ibv_reg_mr(3). The dma-buf is one of stand_in.c's. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int file, int access)
{
    char *bytes;
    int allowed = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                  IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING;
    if (has_habit("peermem") || has_habit("no dma-buf")) return errno = EOPNOTSUPP, NULL;
    if (pread(file, &bytes, sizeof bytes, 0) != sizeof bytes) return errno = EBADF, NULL;
    if (access & ~allowed || (offset - iova) % getpagesize() || offset + len > (size_t)lseek(file, 0, SEEK_END))
        return errno = EINVAL, NULL;
    if (has_habit("small BAR1") && len > 256 << 20) return errno = ENOMEM, NULL;
    return add_region(iova, len, bytes + offset, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    *(struct region *)mr = (struct region){0};
    live_regions--;
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int len, void *user, struct ibv_comp_channel *channel, int vector)
{
    return calloc(1, sizeof(struct ibv_cq));
}

/* Like efa, a device with no windows has no connected queue pairs either. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    return has_habit("no windows") ? (errno = EOPNOTSUPP, NULL) : calloc(1, sizeof(struct ibv_qp));
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (mask & IBV_QP_PKEY_INDEX) last_pkey_index = attr->pkey_index;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) { return free(qp), 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }
