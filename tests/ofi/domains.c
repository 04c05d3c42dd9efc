// The stand-in's entry points, and its fabrics, domains and memory regions.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>

#include "check.h"

#define EXPORT __attribute__((visibility("default")))
#define REAL(function) ((typeof(&function))dlsym(library(), #function))

enum { NICS = 4 };

static void *library(void) {
  // Its calls to itself must not come back here.
  static void *_Atomic loaded;
  if (!loaded) loaded = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_DEEPBIND);
  REQUIRE(loaded, dlerror());
  return loaded;
}

EXPORT uint32_t fi_version(void) { return REAL(fi_version)(); }
EXPORT const char *fi_strerror(int number) { return REAL(fi_strerror)(number); }
EXPORT struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
EXPORT void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }

static struct fi_info *find_tcp(void) {
  const char *interface = getenv("OFI_CHECK_INTERFACE");
  struct fi_info *hints = fi_allocinfo(), *found;
  hints->caps = FI_MSG | FI_RMA;
  hints->addr_format = FI_SOCKADDR_IN;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->name = strdup(interface ? interface : "lo");
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->fabric_attr->prov_name = strdup("tcp");
  REQUIRE(REAL(fi_getinfo)(FI_VERSION(2, 0), NULL, NULL, 0, hints, &found) == 0, "there is no tcp provider");
  fi_freeinfo(hints);
  return found;
}

static void rename_to(char **field, const char *name) {
  free(*field);
  *field = strdup(name);
}

// One NIC on one fabric, or NULL if the hints rule it out. A mode that is offered is kept.
static struct fi_info *offer(const struct fi_info *tcp, const struct fi_info *hints, const char *fabric, int nic) {
  bool is_efa = strcmp(fabric, "cxi") != 0, is_direct = strcmp(fabric, "efa-direct") == 0;
  int needed = FI_MR_ALLOCATED | (is_efa ? FI_MR_VIRT_ADDR | FI_MR_PROV_KEY : FI_MR_ENDPOINT);
  if (is_direct) needed |= FI_MR_LOCAL;
  uint64_t orders = FI_ORDER_SAS | (is_efa ? 0 : FI_ORDER_WAW | FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAR);
  if ((hints->domain_attr->mr_mode & needed) != needed || (is_direct && !(hints->mode & FI_CONTEXT2))) return NULL;
  if (hints->ep_attr->type != FI_EP_RDM || hints->domain_attr->data_progress == FI_PROGRESS_AUTO) return NULL;
  if ((hints->tx_attr->msg_order & ~orders) || (is_efa && (hints->caps & FI_RMA_EVENT))) return NULL;

  struct fi_info *info = fi_dupinfo(tcp);
  char domain[32];
  snprintf(domain, sizeof domain, is_efa ? "efa_%d-rdm" : "cxi%d", nic);
  rename_to(&info->fabric_attr->prov_name, is_efa ? "efa" : "cxi");
  rename_to(&info->fabric_attr->name, fabric);
  rename_to(&info->domain_attr->name, domain);
  info->caps = hints->caps;
  info->mode = is_efa ? hints->mode & (FI_CONTEXT2 | FI_MSG_PREFIX) : 0;
  info->addr_format = is_efa ? FI_ADDR_EFA : FI_ADDR_CXI;
  info->domain_attr->threading = hints->domain_attr->threading;
  info->domain_attr->mr_mode = needed | (hints->domain_attr->mr_mode & (is_efa ? FI_MR_LOCAL : FI_MR_PROV_KEY));
  info->domain_attr->mr_key_size = 4;
  info->ep_attr->msg_prefix_size = info->mode & FI_MSG_PREFIX ? 64 : 0;
  // These are less than the real ones, so that the tests reach them.
  info->ep_attr->max_msg_size = is_efa ? 384 << 10 : 1 << 30;
  info->tx_attr->size = is_efa ? 48 : 256;
  info->rx_attr->size = is_efa ? 48 : 256;
  info->tx_attr->inject_size = is_efa ? 32 : 192;
  info->tx_attr->msg_order = info->rx_attr->msg_order = hints->tx_attr->msg_order;
  return info;
}

EXPORT int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                      const struct fi_info *hints, struct fi_info **found) {
  const char *pose = getenv("OFI_CHECK_POSE");
  REQUIRE(pose && (!strcmp(pose, "cxi") || !strcmp(pose, "efa")), "OFI_CHECK_POSE must be cxi or efa");
  REQUIRE(hints, "without hints a program has agreed to no mode");
  REQUIRE(version >= FI_VERSION(1, 18) || strcmp(pose, "efa"), "before interface 1.18, efa may not read by RDMA");
  const char *fabrics[] = {strcmp(pose, "efa") ? NULL : "efa-direct", pose};
  struct fi_info *tcp = find_tcp(), **last = found;
  *found = NULL;
  for (int fabric = 0; fabric < 2; fabric++)
    for (int nic = 0; nic < NICS && fabrics[fabric]; nic++)
      if ((*last = offer(tcp, hints, fabrics[fabric], nic))) last = &(*last)->next;
  fi_freeinfo(tcp);
  return *found ? 0 : -FI_ENODATA;
}

// Peers can read a region only from here on.
static int enable_region(struct region *region) {
  int status = fi_mr_reg(region->domain->real, region->start, region->len, region->access, 0, region->key, 0,
                         &region->real, NULL);
  region->is_enabled = status == 0;
  if (region->is_enabled) region->shown.key = region->key;
  return status;
}

static int close_region(struct fid *fid) {
  struct region *region = (struct region *)fid;
  LOCK(region->domain);
  REQUIRE(region->users == 0, "a region was closed while an operation in flight names it");
  struct region **link = &region->domain->regions;
  while (*link != region) link = &(*link)->next;
  *link = region->next;
  if (region->bound) region->bound->regions--;
  if (region->real) fi_close(&region->real->fid);
  free(region);
  return 0;
}

static int bind_region(struct fid *fid, struct fid *other, uint64_t flags) {
  struct region *region = (struct region *)fid;
  struct endpoint *endpoint = (struct endpoint *)other;
  LOCK(region->domain);
  REQUIRE(region->domain->info->domain_attr->mr_mode & FI_MR_ENDPOINT, "a region was bound without FI_MR_ENDPOINT");
  REQUIRE(other->fclass == FI_CLASS_EP && endpoint->domain == region->domain && endpoint->is_enabled && !flags,
          "a region must be bound to an enabled endpoint of its own domain");
  REQUIRE(!region->bound, "a region was bound twice");
  region->bound = endpoint;
  endpoint->regions++;
  return 0;
}

static int control_region(struct fid *fid, int command, void *argument) {
  struct region *region = (struct region *)fid;
  LOCK(region->domain);
  REQUIRE(command == FI_ENABLE && region->bound, "a region must be bound before it is enabled");
  return enable_region(region);
}

static int register_region(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **made, void *context) {
  static struct fi_ops ops = {sizeof ops, close_region, bind_region, control_region};
  static atomic_uint next_key = 1;
  struct domain *domain = (struct domain *)fid;
  int mode = domain->info->domain_attr->mr_mode;
  REQUIRE(domain->info->domain_attr->threading == FI_THREAD_SAFE, "any thread may register only under FI_THREAD_SAFE");
  REQUIRE(len > 0 && offset == 0, "a region must have bytes, and no offset");
  REQUIRE(!(access & FI_REMOTE_WRITE), "no memory may be remotely writable");
  if (mode & FI_MR_PROV_KEY) key = next_key++;
  REQUIRE(key >> 32 == 0, "a requested key is longer than mr_key_size");
  LOCK(domain);
  struct region *region = calloc(1, sizeof *region);
  *region = (struct region){.shown = {{FI_CLASS_MR, context, &ops}, region, FI_KEY_NOTAVAIL},
                            .domain = domain, .start = start, .len = len, .access = access, .key = key};
  int status = mode & FI_MR_ENDPOINT ? 0 : enable_region(region);
  if (status) return free(region), status;
  region->next = domain->regions;
  domain->regions = region;
  *made = &region->shown;
  return 0;
}

static int open_vector(struct fid_domain *parent, struct fi_av_attr *attributes, struct fid_av **made, void *context) {
  REQUIRE(!attributes->flags && !attributes->rx_ctx_bits && !attributes->name, "an address vector must be plain");
  return fi_av_open(((struct domain *)parent)->real, attributes, made, context);
}

static int close_domain(struct fid *fid) {
  struct domain *domain = (struct domain *)fid;
  REQUIRE(!domain->regions && !domain->children && fi_close(&domain->real->fid) == 0,
          "a domain was closed before its objects");
  fi_freeinfo(domain->info);
  fi_freeinfo(domain->real_info);
  free(domain);
  return 0;
}

static int open_domain(struct fid_fabric *parent, struct fi_info *info, struct fid_domain **made, void *context) {
  static struct fi_ops fid_ops = {sizeof fid_ops, close_domain};
  static struct fi_ops_domain ops = {sizeof ops, open_vector, open_queue, open_endpoint};
  static struct fi_ops_mr mr_ops = {sizeof mr_ops, register_region};
  REQUIRE(strcmp(info->fabric_attr->name, "efa-direct"), "efa-direct carries only one packet in a message");
  struct domain *domain = calloc(1, sizeof *domain);
  *domain = (struct domain){.shown = {{FI_CLASS_DOMAIN, context, &fid_ops}, &ops, &mr_ops},
                            .lock = PTHREAD_MUTEX_INITIALIZER, .info = fi_dupinfo(info), .real_info = find_tcp(),
                            .is_efa = !strcmp(info->fabric_attr->prov_name, "efa")};
  domain->real_info->domain_attr->mr_mode = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
  *made = &domain->shown;
  return fi_domain(((struct fabric *)parent)->real, domain->real_info, &domain->real, NULL);
}

static int close_fabric(struct fid *fid) {
  REQUIRE(fi_close(&((struct fabric *)fid)->real->fid) == 0, "a fabric was closed before its domain");
  free(fid);
  return 0;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **made, void *context) {
  static struct fi_ops fid_ops = {sizeof fid_ops, close_fabric};
  static struct fi_ops_fabric ops = {.size = sizeof ops, .domain = open_domain, .eq_open = open_events,
                                     .trywait = try_wait};
  struct fabric *fabric = calloc(1, sizeof *fabric);
  fabric->shown = (struct fid_fabric){{FI_CLASS_FABRIC, context, &fid_ops}, &ops, attributes->api_version};
  struct fi_info *tcp = find_tcp();
  int status = REAL(fi_fabric)(tcp->fabric_attr, &fabric->real, NULL);
  fi_freeinfo(tcp);
  *made = &fabric->shown;
  return status;
}
