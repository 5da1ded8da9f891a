/* A libfabric program's side of the tests. It is C because most of that API is inline functions, and so
 * that our Rust declarations meet structures that the real headers laid out. */

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TIMEOUT 120 /* seconds */

#define MUST(call)                                                      \
    do {                                                                \
        int status = (call);                                            \
        if (status < 0) {                                               \
            fprintf(stderr, "%s: %s\n", #call, fi_strerror(-status));   \
            abort();                                                    \
        }                                                               \
    } while (0)

struct side {
    struct fid_domain *domain;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
    int keeps_endpoint;
};

/* Providers clear the mode bits that they can do without, so `mr_mode` is put back before the domain opens. */
struct side *side_open(const char *provider, const char *node, int mr_mode)
{
    struct side *side = calloc(1, sizeof *side);
    struct fi_info *hints = fi_allocinfo();
    /* FI_MR_BASIC stands alone, and has an older way to say FI_MR_LOCAL. */
    uint64_t old_local = mr_mode == (FI_MR_BASIC | FI_MR_LOCAL) ? FI_LOCAL_MR : 0;
    mr_mode = old_local ? FI_MR_BASIC : mr_mode;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->ep_attr->type = strcmp(provider, "verbs") ? FI_EP_RDM : FI_EP_MSG;
    hints->caps = strcmp(provider, "lnx") ? FI_MSG | FI_RMA : FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_RX_CQ_DATA;
    hints->tx_attr->op_flags = strncmp(provider, "verbs", 5) ? FI_DELIVERY_COMPLETE : 0;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->mr_mode = mr_mode;
    MUST(fi_getinfo(FI_VERSION(1, 9), *node ? node : NULL, NULL, *node ? FI_SOURCE : 0, hints, &side->info));
    fi_freeinfo(hints);
    side->info->domain_attr->mr_mode |= mr_mode;
    side->info->mode |= old_local;
    MUST(fi_fabric(side->info->fabric_attr, &side->fabric, NULL));
    MUST(fi_domain(side->fabric, side->info, &side->domain, NULL));
    return side;
}

/* Has the fi_info claim to be another provider's. */
void side_rename(struct side *side, const char *provider, const char *domain)
{
    free(side->info->fabric_attr->prov_name);
    free(side->info->domain_attr->name);
    side->info->fabric_attr->prov_name = strdup(provider);
    side->info->domain_attr->name = strdup(domain);
}

static void open_endpoint(struct side *side)
{
    if (side->ep)
        return;
    MUST(fi_av_open(side->domain, &(struct fi_av_attr){.type = FI_AV_MAP}, &side->av, NULL));
    MUST(fi_cq_open(side->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &side->cq, NULL));
    MUST(fi_endpoint(side->domain, side->info, &side->ep, NULL));
    MUST(fi_ep_bind(side->ep, &side->av->fid, 0));
    MUST(fi_ep_bind(side->ep, &side->cq->fid, FI_SEND | FI_RECV));
    MUST(fi_enable(side->ep));
}

/* Opens the endpoint that every later transfer will use. */
struct fid_ep *side_endpoint(struct side *side)
{
    open_endpoint(side);
    side->keeps_endpoint = 1;
    return side->ep;
}

static void close_endpoint(struct side *side)
{
    if (side->ep && !side->keeps_endpoint) {
        MUST(fi_close(&side->ep->fid));
        MUST(fi_close(&side->cq->fid));
        MUST(fi_close(&side->av->fid));
        side->ep = NULL;
    }
}

/* A domain refuses to close over a registration, so this also proves that none is left. */
void side_close(struct side *side)
{
    side->keeps_endpoint = 0;
    close_endpoint(side);
    MUST(fi_close(&side->domain->fid));
    MUST(fi_close(&side->fabric->fid));
    fi_freeinfo(side->info);
    free(side);
}

/* 1 for a completion, -1 for a failed one, 0 for none. */
static int progress(struct side *side)
{
    ssize_t count = fi_cq_read(side->cq, &(struct fi_cq_entry){0}, 1);
    if (count == -FI_EAVAIL) {
        MUST(fi_cq_readerr(side->cq, &(struct fi_cq_err_entry){0}, 0));
        return -1;
    }
    return count > 0;
}

struct segment {
    uint64_t address;
    size_t len;
    uint64_t key; /* a descriptor for local memory and for a receive */
};

enum operation { SEND, WRITE, READ };

static ssize_t post(struct side *near, enum operation operation, struct segment local, struct segment remote,
                    void *context)
{
    void *buf = (void *)local.address, *desc = (void *)local.key;
    if (operation == SEND && !(near->info->caps & FI_MSG))
        return fi_tsend(near->ep, buf, local.len, desc, near->peer, 0, context);
    if (operation == SEND)
        return fi_send(near->ep, buf, local.len, desc, near->peer, context);
    if (operation == WRITE)
        return fi_write(near->ep, buf, local.len, desc, near->peer, remote.address, remote.key, context);
    return fi_read(near->ep, buf, local.len, desc, near->peer, remote.address, remote.key, context);
}

/* Says whether it worked. Each transfer has new endpoints, since one that fails breaks the connection. */
int transfer(struct side *near, struct side *far, enum operation operation, struct segment local,
             struct segment remote)
{
    char name[4096]; /* lnx has an address for each link */
    struct fi_context contexts[2];
    int posted = 0, sent = 0, received = operation != SEND;
    open_endpoint(near);
    open_endpoint(far);
    MUST(fi_getname(&far->ep->fid, name, &(size_t){sizeof name}));
    MUST(fi_av_insert(near->av, name, 1, &near->peer, 0, NULL));
    if (operation == SEND && !(far->info->caps & FI_MSG))
        MUST(fi_trecv(far->ep, (void *)remote.address, remote.len, (void *)remote.key, FI_ADDR_UNSPEC, 0, 0, &contexts[1]));
    else if (operation == SEND)
        MUST(fi_recv(far->ep, (void *)remote.address, remote.len, (void *)remote.key, FI_ADDR_UNSPEC, &contexts[1]));
    for (time_t start = time(NULL); sent == 0 || (sent > 0 && received == 0); usleep(50)) {
        MUST(time(NULL) - start > TIMEOUT ? -FI_ETIMEDOUT : 0);
        if (!posted) {
            ssize_t result = post(near, operation, local, remote, &contexts[0]);
            MUST(result == -FI_EAGAIN ? 0 : result);
            posted = result == 0;
        }
        sent += progress(near);
        received += progress(far);
    }
    close_endpoint(near);
    close_endpoint(far);
    return sent > 0 && received > 0;
}
