// Sends itself messages and reads itself through the stand-in, making the mistake that its argument
// names. With "none" it must succeed, and it prints the order in which its messages came.
#include "check.h"

enum { MESSAGES = 16, LEN = 256 };

static const char *mistake;
static struct fi_info *info;
static struct fid_domain *domain;
static struct fid_ep *endpoint;
static struct fid_cq *queue;
static struct {
  char sent[MESSAGES][LEN], received[MESSAGES][LEN], read[LEN];
} memory;
static struct fi_context2 contexts[2 * MESSAGES + 1];
static int completions;

static bool makes(const char *name) { return strcmp(mistake, name) == 0; }

static void must(long status, const char *call) {
  if (status < 0) fprintf(stderr, "%s: %s\n", call, fi_strerror(-status)), exit(1);
}

static void progress(void) {
  struct fi_cq_msg_entry entry;
  ssize_t count = fi_cq_read(queue, &entry, 1);
  if (count != -FI_EAGAIN) must(count, "fi_cq_read"), completions++;
}

#define MUST(call) must(call, #call)
#define POST(call) for (long status; (status = (call)) == -FI_EAGAIN || (must(status, #call), false);) progress()

static struct fid_mr *register_memory(void) {
  struct fid_mr *region;
  uint64_t access = FI_SEND | FI_RECV | FI_REMOTE_READ | (makes("access") ? 0 : FI_READ);
  uint64_t key = makes("long-key") ? 1ull << 40 : 1000;
  MUST(fi_mr_reg(domain, &memory, sizeof memory - makes("range"), access, 0, key, 0, &region, NULL));
  if (info->domain_attr->mr_mode & FI_MR_ENDPOINT) {
    if (!makes("unbound")) MUST(fi_mr_bind(region, &endpoint->fid, 0));
    if (!makes("disabled")) MUST(fi_mr_enable(region));
  }
  return region;
}

int main(int count, char **arguments) {
  mistake = arguments[count - 1];
  struct fi_info *hints = fi_allocinfo();
  hints->caps = FI_MSG | FI_RMA;
  hints->mode = FI_CONTEXT2 | (makes("prefix") ? FI_MSG_PREFIX : 0);
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = makes("read-after-write") ? FI_ORDER_RAW : 0;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->data_progress = makes("automatic") ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | (makes("modes") ? 0 : FI_MR_ENDPOINT);
  if (!strcmp(getenv("OFI_CHECK_POSE"), "efa")) hints->domain_attr->mr_mode |= FI_MR_PROV_KEY;
  MUST(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
  while (!makes("direct") && !strcmp(info->fabric_attr->name, "efa-direct")) info = info->next;

  struct fid_fabric *fabric;
  struct fid_av *vector;
  struct fid_eq *events;
  MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
  MUST(fi_domain(fabric, info, &domain, NULL));
  MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &vector, NULL));
  MUST(fi_cq_open(domain, &(struct fi_cq_attr){makes("overflow") ? 4 : 64, .format = FI_CQ_FORMAT_MSG}, &queue, NULL));
  MUST(fi_endpoint(domain, info, &endpoint, NULL));
  MUST(fi_ep_bind(endpoint, &vector->fid, 0));
  MUST(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
  MUST(fi_eq_open(fabric, &(struct fi_eq_attr){0}, &events, NULL));
  if (!makes("no-events")) MUST(fi_ep_bind(endpoint, &events->fid, 0));
  MUST(fi_enable(endpoint));
  char name[64];
  fi_addr_t self;
  MUST(fi_getname(&endpoint->fid, name, &(size_t){sizeof name}));
  MUST(fi_av_insert(vector, name, 1, &self, 0, NULL));
  struct fid_mr *region = register_memory();
  bool is_described = (info->domain_attr->mr_mode & FI_MR_LOCAL) && !makes("descriptor");
  void *descriptor = is_described ? fi_mr_desc(region) : NULL;

  // The read goes first, so that the connection is made before the messages are posted.
  bool is_virtual = (info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  uint64_t address = is_virtual != makes("address") ? (uintptr_t)&memory : 0;
  memory.sent[0][1] = 7;
  POST(fi_read(endpoint, memory.read, LEN, descriptor, self, address, fi_mr_key(region), &contexts[2 * MESSAGES]));
  if (makes("early-close") || makes("reading")) fi_close(&region->fid);
  if (makes("reading")) fi_close(&endpoint->fid);
  if (makes("wait")) fi_trywait(fabric, &(struct fid *){&queue->fid}, 1);
  while (completions < 1) progress();
  must(memory.read[1] == 7 ? 0 : -FI_EIO, "the read");

  if (makes("inject") || makes("prefix")) POST(fi_inject(endpoint, memory.sent, makes("inject") ? LEN : 8, self));
  for (int index = 0; index < MESSAGES; index++) {
    void *context = makes("no-context") ? NULL : &contexts[makes("one-context") ? 0 : index];
    POST(fi_recv(endpoint, memory.received[index], LEN, descriptor, FI_ADDR_UNSPEC, context));
  }
  for (int index = 0; index < MESSAGES; index++) {
    memory.sent[index][0] = index;
    POST(fi_send(endpoint, memory.sent[index], LEN, descriptor, self, &contexts[MESSAGES + index]));
    if (makes("reuse")) memory.sent[index][0]++;
    if (makes("touch-context")) contexts[MESSAGES + index].internal[7] = NULL;
  }
  while (completions < 2 * MESSAGES + 1) progress();
  for (int index = 0; index < MESSAGES; index++) printf("%d ", memory.received[index][0]);

  if (!makes("late-close")) MUST(fi_close(&region->fid));
  struct fid *rest[] = {&endpoint->fid, &queue->fid, &events->fid, &vector->fid, &domain->fid, &fabric->fid};
  for (size_t index = 0; index < sizeof rest / sizeof *rest; index++) MUST(fi_close(rest[index]));
}
