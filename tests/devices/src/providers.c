/* Stand-ins for the providers that need hardware. Each goes in front of a real domain's calls, so that
 * transfers are real, and adds the rules that the provider's source has for regions. */

#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum provider { CXI, CXI_CACHING_KEYS, LNX };

/* As in rdma/fi_cxi_ext.h, which Debian lacks. */
enum { GET_MR_MATCH_EVENTS = -(0xccc << 16) + 4, GET_PROV_KEY_CACHE = -(0xccc << 16) + 8 };

/* The length of an fi_mr_attr in libfabric 2.6. */
enum { NEWER_ATTR = 112 };

/* The domain's `mr` points at the first field. */
struct stand_in {
    struct fi_ops_mr mr_calls, *real;
    struct fi_ops calls;
    enum provider provider;
    atomic_int callers, open;
};

struct region {
    struct fid_mr mr, *real;
    struct fid_domain *domain;
    struct iovec range;
    uint64_t access, requested_key;
    bool bound;
};

static struct stand_in *of(struct fid_domain *domain) { return (struct stand_in *)domain->mr; }

static bool is_remote(struct region *region) { return region->access & (FI_REMOTE_READ | FI_REMOTE_WRITE); }

/* lnx keeps its regions in a pool with no lock, so two callers at once would corrupt it. */
static void use_pool(struct stand_in *self)
{
    if (self->provider != LNX)
        return;
    if (self->callers++)
        abort();
    usleep(200);
    self->callers--;
}

static int register_really(struct region *region)
{
    int status = of(region->domain)->real->reg(&region->domain->fid, region->range.iov_base, region->range.iov_len,
                                               region->access, 0, region->requested_key, 0, &region->real, NULL);
    if (status == 0)
        region->mr.mem_desc = region->real->mem_desc;
    return status;
}

static int region_close(struct fid *fid)
{
    struct region *region = (struct region *)fid;
    int status = region->real ? fi_close(&region->real->fid) : 0;
    use_pool(of(region->domain));
    of(region->domain)->open--;
    free(region);
    return status;
}

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags)
{
    struct region *region = (struct region *)fid;
    if (of(region->domain)->provider == LNX)
        return -FI_ENOSYS;
    if (endpoint->fclass != FI_CLASS_EP || flags || region->bound)
        return -FI_EINVAL;
    region->bound = true;
    return 0;
}

/* cxi has no key for a region, and lets no peer reach it, until it is bound and enabled. */
static int region_control(struct fid *fid, int command, void *argument)
{
    struct region *region = (struct region *)fid;
    if (command != FI_ENABLE || !region->bound)
        return -FI_EINVAL;
    int status = region->real ? 0 : register_really(region);
    if (status == 0 && is_remote(region))
        region->mr.key = region->real->key;
    return status;
}

static struct fi_ops region_calls = {sizeof region_calls, region_close, region_bind, region_control};

static int open_region(struct fid *fid, struct iovec range, uint64_t access, uint64_t key, struct fid_mr **mr)
{
    struct region *region = malloc(sizeof *region);
    *region = (struct region){{{FI_CLASS_MR, NULL, &region_calls}, NULL, FI_KEY_NOTAVAIL}, NULL,
                              (struct fid_domain *)fid, range, access, key};
    use_pool(of(region->domain));
    int status = is_remote(region) ? 0 : register_really(region);
    if (status) {
        free(region);
        return status;
    }
    of(region->domain)->open++;
    *mr = &region->mr;
    return 0;
}

static int reg(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset, uint64_t key,
               uint64_t flags, struct fid_mr **mr, void *context)
{
    if (of((struct fid_domain *)fid)->provider == LNX)
        return -FI_ENOSYS;
    return open_region(fid, (struct iovec){(void *)start, len}, access, key, mr);
}

/* lnx copies the whole struct as its own release has it, so whatever follows our fields must be zero. */
static int regattr(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr)
{
    static const char zeros[NEWER_ATTR];
    if (attr->iov_count != 1 || memcmp(&attr->context, zeros, NEWER_ATTR - offsetof(struct fi_mr_attr, context)))
        return -FI_EINVAL;
    return open_region(fid, *attr->mr_iov, attr->access, attr->requested_key, mr);
}

static int domain_control(struct fid *fid, int command, void *answer)
{
    if (command != GET_PROV_KEY_CACHE && command != GET_MR_MATCH_EVENTS)
        return -FI_EINVAL;
    *(bool *)answer = command == GET_PROV_KEY_CACHE && of((struct fid_domain *)fid)->provider == CXI_CACHING_KEYS;
    return 0;
}

void imitate(struct fid_domain *domain, struct fi_info *info, enum provider provider)
{
    struct stand_in *self = malloc(sizeof *self);
    *self = (struct stand_in){{sizeof self->mr_calls, reg, NULL, regattr}, domain->mr, *domain->fid.ops, provider};
    self->calls.control = domain_control;
    domain->mr = &self->mr_calls;
    domain->fid.ops = &self->calls;
    if (provider != LNX)
        info->domain_attr->mr_mode |= FI_MR_ENDPOINT;
}

int open_regions(struct fid_domain *domain) { return of(domain)->open; }
