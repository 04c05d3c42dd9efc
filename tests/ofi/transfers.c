// The stand-in's endpoints and completion queues. Progress is manual, so an operation starts only when
// the queue is read, and then in any order that was not ruled out. Completions come in any order too.
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum kind { SEND, INJECT, RECEIVE, READ };
// An operation that is LOST will never complete, as fi_efa(7) allows once the peer has gone.
enum state { WAITING, STARTED, DONE, FAILED, LOST };

// FI_OPT_SHARED_MEMORY_PERMITTED, which headers before 1.20 lack.
enum { SHARED_MEMORY_PERMITTED = 11 };
// What the provider writes over a context that it holds.
enum { SCRIBBLE = 0x5c };
// The seconds after which cxi fails a read that has had no answer.
enum { RETRY_TIME = 3 };

struct operation {
  struct operation *next;
  enum kind kind;
  enum state state;
  char *bytes;
  // What a send held when it was posted, or where a read on cxi lands first.
  char *copy;
  size_t len;
  struct region *region;
  fi_addr_t peer;
  uint64_t address, key;
  void *context;
  int error;
  time_t posted;
};

struct events {
  struct fid_eq shown;
  _Atomic int errors;
  bool is_bound;
};

struct queue {
  struct fid_cq shown;
  struct fid_cq *real;
  struct domain *domain;
  struct endpoint *endpoint;
  size_t size;
  // It watches the real descriptor only from fi_trywait until the next completion. It is -1 if there is none.
  int fd, real_fd;
};

#define EACH(it, endpoint) for (struct operation *it = (endpoint)->operations; it; it = it->next)

static bool one_in(struct endpoint *endpoint, int count) { return rand_r(&endpoint->seed) % count == 0; }

static bool has_context_mode(struct endpoint *endpoint) { return endpoint->domain->info->mode & FI_CONTEXT2; }

static struct region *region_of(struct domain *domain, const struct operation *wanted, void *descriptor) {
  bool is_needed = (domain->info->domain_attr->mr_mode & FI_MR_LOCAL) && wanted->kind != INJECT;
  REQUIRE(descriptor || !is_needed, "FI_MR_LOCAL needs a descriptor");
  if (!descriptor) return NULL;
  struct region *region = domain->regions;
  while (region && region != descriptor) region = region->next;
  REQUIRE(region && region->is_enabled, "a descriptor is not of an enabled region of this domain");
  REQUIRE(wanted->bytes >= region->start && wanted->bytes + wanted->len <= region->start + region->len,
          "a buffer lies outside its region");
  uint64_t access = wanted->kind == SEND ? FI_SEND : wanted->kind == RECEIVE ? FI_RECV : FI_READ;
  REQUIRE(region->access & access, "a region was not registered for this use");
  return region;
}

static ssize_t post(struct fid_ep *fid, struct operation wanted, void *descriptor) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  const struct fi_info *info = endpoint->domain->info;
  LOCK(endpoint->domain);
  REQUIRE(endpoint->is_enabled, "an endpoint was used before it was enabled");
  REQUIRE(wanted.len <= info->ep_attr->max_msg_size, "a transfer is longer than max_msg_size");
  REQUIRE(wanted.kind != INJECT || wanted.len <= info->tx_attr->inject_size, "a message is longer than inject_size");
  REQUIRE(wanted.kind != READ || (info->caps & FI_RMA), "a read needs FI_RMA");
  REQUIRE(wanted.kind != READ || wanted.key != FI_KEY_NOTAVAIL, "a key was taken before its region was enabled");
  wanted.region = region_of(endpoint->domain, &wanted, descriptor);
  if (wanted.kind != READ) {
    size_t prefix = info->ep_attr->msg_prefix_size;
    REQUIRE(wanted.len >= prefix, "FI_MSG_PREFIX needs room before each message");
    wanted.bytes += prefix;
    wanted.len -= prefix;
  }
  bool holds_context = has_context_mode(endpoint) && wanted.kind != INJECT;
  REQUIRE(wanted.context || !holds_context, "FI_CONTEXT2 needs a context");
  size_t alike = 0, completing = 0;
  struct operation **last = &endpoint->operations;
  EACH(other, endpoint) {
    REQUIRE(!holds_context || other->context != wanted.context, "a context was reused before its completion");
    alike += (other->kind == RECEIVE) == (wanted.kind == RECEIVE);
    completing += other->kind != INJECT;
    last = &other->next;
  }
  size_t depth = wanted.kind == RECEIVE ? info->rx_attr->size : info->tx_attr->size;
  if (alike >= depth || one_in(endpoint, 64)) return -FI_EAGAIN;
  REQUIRE(wanted.kind == INJECT || completing < endpoint->queue->size, "the completion queue could overflow");

  if (wanted.kind == SEND || wanted.kind == INJECT) wanted.copy = memcpy(malloc(wanted.len), wanted.bytes, wanted.len);
  if (wanted.kind == READ && !endpoint->domain->is_efa) wanted.copy = malloc(wanted.len);
  wanted.posted = time(NULL);
  if (wanted.region) wanted.region->users++;
  if (holds_context) memset(wanted.context, SCRIBBLE, sizeof(struct fi_context2));
  *last = memcpy(malloc(sizeof wanted), &wanted, sizeof wanted);
  return 0;
}

static ssize_t post_receive(struct fid_ep *fid, void *bytes, size_t len, void *descriptor, fi_addr_t peer, void *context) {
  return post(fid, (struct operation){.kind = RECEIVE, .bytes = bytes, .len = len, .context = context}, descriptor);
}

static ssize_t post_send(struct fid_ep *fid, const void *bytes, size_t len, void *descriptor, fi_addr_t peer, void *context) {
  struct operation send = {.kind = SEND, .bytes = (char *)bytes, .len = len, .peer = peer, .context = context};
  return post(fid, send, descriptor);
}

static ssize_t post_inject(struct fid_ep *fid, const void *bytes, size_t len, fi_addr_t peer) {
  return post(fid, (struct operation){.kind = INJECT, .bytes = (char *)bytes, .len = len, .peer = peer}, NULL);
}

static ssize_t post_read(struct fid_ep *fid, void *into, size_t len, void *descriptor, fi_addr_t peer, uint64_t address,
                         uint64_t key, void *context) {
  struct operation read = {.kind = READ, .bytes = into, .len = len, .peer = peer, .address = address, .key = key,
                           .context = context};
  return post(fid, read, descriptor);
}

// Gives an operation's buffer and context back to the program.
static void release(struct endpoint *endpoint, struct operation *operation) {
  REQUIRE(operation->kind != SEND || !memcmp(operation->bytes, operation->copy, operation->len),
          "a send's buffer was changed before its completion");
  for (size_t at = 0; has_context_mode(endpoint) && operation->context && at < sizeof(struct fi_context2); at++)
    REQUIRE(((unsigned char *)operation->context)[at] == SCRIBBLE, "a context was changed before its completion");
  if (operation->region) operation->region->users--;
  struct operation **link = &endpoint->operations;
  while (*link != operation) link = &(*link)->next;
  *link = operation->next;
  free(operation->copy);
  free(operation);
}

static void fail(struct endpoint *endpoint, struct operation *operation, int error) {
  bool is_silent = endpoint->domain->is_efa && operation->kind == READ;
  if (endpoint->events) endpoint->events->errors++;
  operation->error = error;
  operation->state = is_silent ? LOST : operation->kind == INJECT ? DONE : FAILED;
}

// tcp cannot cancel the read, so what is left of it ends as an injected message does, with no completion.
static void time_out(struct operation *read) {
  struct operation *failed = memcpy(malloc(sizeof *read), read, sizeof *read);
  failed->state = FAILED;
  failed->error = FI_EIO;
  failed->copy = NULL;
  *read = (struct operation){failed, INJECT, read->state == STARTED ? STARTED : DONE, .copy = read->copy};
}

static void start_some(struct endpoint *endpoint) {
  bool is_ordered = endpoint->domain->info->tx_attr->msg_order != 0;
  EACH(it, endpoint) {
    char *into = it->copy ? it->copy : it->bytes;
    if (it->state != WAITING || (!is_ordered && it->kind != RECEIVE && one_in(endpoint, 3))) continue;
    ssize_t status = it->kind == RECEIVE ? fi_recv(endpoint->real, it->bytes, it->len, NULL, FI_ADDR_UNSPEC, it)
                     : it->kind == READ  ? fi_read(endpoint->real, into, it->len, NULL, it->peer, it->address, it->key, it)
                                         : fi_send(endpoint->real, it->copy, it->len, NULL, it->peer, it);
    if (status == 0) it->state = STARTED;
    else if (status != -FI_EAGAIN) fail(endpoint, it, -status);
    else if (is_ordered) return;
  }
}

static void collect(struct queue *queue) {
  struct fi_cq_msg_entry entry;
  struct fi_cq_err_entry error = {0};
  for (ssize_t count; (count = fi_cq_read(queue->real, &entry, 1)) != -FI_EAGAIN;) {
    if (count == 1) {
      struct operation *operation = entry.op_context;
      operation->state = DONE;
      if (operation->kind == READ && operation->copy) memcpy(operation->bytes, operation->copy, operation->len);
      if (operation->kind == RECEIVE) operation->len = entry.len + queue->domain->info->ep_attr->msg_prefix_size;
    } else if (fi_cq_readerr(queue->real, &error, 0) == 1 && error.op_context) {
      fail(queue->endpoint, error.op_context, error.err);
    }
  }
}

// Any one of the operations that are in this state.
static struct operation *pick(struct endpoint *endpoint, enum state state) {
  struct operation *picked = NULL;
  int seen = 0;
  EACH(it, endpoint) if (it->state == state && one_in(endpoint, ++seen)) picked = it;
  return picked;
}

static ssize_t read_queue(struct fid_cq *fid, void *entries, size_t room) {
  struct queue *queue = (struct queue *)fid;
  struct endpoint *endpoint = queue->endpoint;
  LOCK(queue->domain);
  if (!endpoint) return -FI_EAGAIN;
  start_some(endpoint);
  collect(queue);
  time_t now = time(NULL);
  EACH(it, endpoint) if (it->kind == READ && it->copy && it->state <= STARTED && now - it->posted >= RETRY_TIME) time_out(it);
  size_t count = 0;
  for (struct operation *done; count < room && (done = pick(endpoint, DONE)); release(endpoint, done)) {
    // Only a receive's completion has a length.
    struct fi_cq_msg_entry entry = {done->context, 0, done->kind == RECEIVE ? done->len : 0};
    if (done->kind != INJECT) ((struct fi_cq_msg_entry *)entries)[count++] = entry;
  }
  if (count && queue->fd >= 0) epoll_ctl(queue->fd, EPOLL_CTL_DEL, queue->real_fd, NULL);
  return count ? (ssize_t)count : pick(endpoint, FAILED) ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
  struct queue *queue = (struct queue *)fid;
  LOCK(queue->domain);
  struct operation *failed = pick(queue->endpoint, FAILED);
  if (!failed) return -FI_EAGAIN;
  *entry = (struct fi_cq_err_entry){.op_context = failed->context, .err = failed->error};
  release(queue->endpoint, failed);
  return 1;
}

int try_wait(struct fid_fabric *fabric, struct fid **fids, int count) {
  struct queue *queue = (struct queue *)fids[0];
  LOCK(queue->domain);
  REQUIRE(count == 1 && queue->fd >= 0, "fi_trywait needs a queue with a wait object");
  EACH(it, queue->endpoint) if (it->state != STARTED && it->state != LOST) return -FI_EAGAIN;
  epoll_ctl(queue->fd, EPOLL_CTL_ADD, queue->real_fd, &(struct epoll_event){.events = EPOLLIN});
  return fi_trywait(((struct fabric *)fabric)->real, &(struct fid *){&queue->real->fid}, 1);
}

static int control_queue(struct fid *fid, int command, void *argument) {
  struct queue *queue = (struct queue *)fid;
  if (command != FI_GETWAIT || queue->fd < 0) return -FI_ENOSYS;
  *(int *)argument = queue->fd;
  return 0;
}

static int close_queue(struct fid *fid) {
  struct queue *queue = (struct queue *)fid;
  LOCK(queue->domain);
  REQUIRE(!queue->endpoint, "a queue was closed before its endpoint");
  queue->domain->children--;
  if (queue->fd >= 0) close(queue->fd);
  int status = fi_close(&queue->real->fid);
  free(queue);
  return status;
}

int open_queue(struct fid_domain *parent, struct fi_cq_attr *attributes, struct fid_cq **made, void *context) {
  static struct fi_ops fid_ops = {.size = sizeof fid_ops, .close = close_queue, .control = control_queue};
  static struct fi_ops_cq ops = {.size = sizeof ops, .read = read_queue, .readerr = read_error};
  struct domain *domain = (struct domain *)parent;
  LOCK(domain);
  REQUIRE(attributes->format == FI_CQ_FORMAT_MSG, "the stand-in knows only FI_CQ_FORMAT_MSG");
  if (attributes->wait_obj != FI_WAIT_NONE && (domain->is_efa || attributes->wait_obj != FI_WAIT_FD)) return -FI_ENOSYS;
  struct queue *queue = calloc(1, sizeof *queue);
  *queue = (struct queue){{{FI_CLASS_CQ, context, &fid_ops}, &ops}, .domain = domain, .size = attributes->size, .fd = -1};
  if (!queue->size && !domain->is_efa) queue->size = 131072;
  int status = fi_cq_open(domain->real, attributes, &queue->real, NULL);
  if (status) return free(queue), status;
  if (attributes->wait_obj == FI_WAIT_FD) {
    queue->fd = epoll_create1(EPOLL_CLOEXEC);
    fi_control(&queue->real->fid, FI_GETWAIT, &queue->real_fd);
  }
  domain->children++;
  *made = &queue->shown;
  return 0;
}

static ssize_t read_event_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags) {
  struct events *events = (struct events *)fid;
  if (events->errors == 0) return -FI_EAGAIN;
  events->errors--;
  *entry = (struct fi_eq_err_entry){.err = FI_EIO};
  return sizeof *entry;
}

static int close_events(struct fid *fid) {
  REQUIRE(!((struct events *)fid)->is_bound, "an event queue was closed before its endpoint");
  free(fid);
  return 0;
}

int open_events(struct fid_fabric *fabric, struct fi_eq_attr *attributes, struct fid_eq **made, void *context) {
  static struct fi_ops fid_ops = {.size = sizeof fid_ops, .close = close_events};
  static struct fi_ops_eq ops = {.size = sizeof ops, .readerr = read_event_error};
  struct events *events = calloc(1, sizeof *events);
  events->shown = (struct fid_eq){{FI_CLASS_EQ, context, &fid_ops}, &ops};
  *made = &events->shown;
  return 0;
}

static int close_endpoint(struct fid *fid) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  LOCK(endpoint->domain);
  REQUIRE(endpoint->regions == 0, "an endpoint was closed before the regions that are bound to it");
  const char *stuck = getenv("OFI_CHECK_STUCK");
  EACH(it, endpoint) {
    REQUIRE(it->kind != READ || endpoint->domain->is_efa, "cxi leaves a read's destination mapped if it is closed first");
    while (it->kind == READ && stuck && !strcmp(stuck, "block")) pause();
    if (it->kind == READ && stuck) return -FI_EBUSY;
  }
  if (endpoint->events) endpoint->events->is_bound = false;
  fi_close(&endpoint->real->fid);
  // Until now, anything could land in the destination of a read that had not completed.
  EACH(it, endpoint) if (it->kind == READ) memset(it->bytes, SCRIBBLE, it->len);
  while (endpoint->operations) release(endpoint, endpoint->operations);
  if (endpoint->queue) endpoint->queue->endpoint = NULL;
  endpoint->domain->children--;
  free(endpoint);
  return 0;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  REQUIRE(!endpoint->is_enabled, "an endpoint was bound after it was enabled");
  if (other->fclass == FI_CLASS_EQ) {
    endpoint->events = (struct events *)other;
    endpoint->events->is_bound = true;
    return 0;
  }
  if (other->fclass != FI_CLASS_CQ) return fi_ep_bind(endpoint->real, other, flags);
  REQUIRE(flags == (FI_TRANSMIT | FI_RECV), "the stand-in knows only one queue for all completions");
  endpoint->queue = (struct queue *)other;
  endpoint->queue->endpoint = endpoint;
  return fi_ep_bind(endpoint->real, &endpoint->queue->real->fid, flags);
}

static int control_endpoint(struct fid *fid, int command, void *argument) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  if (command != FI_ENABLE) return -FI_ENOSYS;
  REQUIRE(endpoint->events || !endpoint->domain->is_efa, "with no event queue, efa aborts at a failed handshake");
  endpoint->is_enabled = true;
  return fi_enable(endpoint->real);
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t len) {
  REQUIRE(!((struct endpoint *)fid)->is_enabled, "an option was set on an enabled endpoint");
  REQUIRE(level == FI_OPT_ENDPOINT && name == SHARED_MEMORY_PERMITTED && len == sizeof(bool),
          "the stand-in knows only FI_OPT_SHARED_MEMORY_PERMITTED");
  return 0;
}

static int get_name(struct fid *fid, void *name, size_t *len) {
  REQUIRE(((struct endpoint *)fid)->is_enabled, "an endpoint has no name until it is enabled");
  return fi_getname(&((struct endpoint *)fid)->real->fid, name, len);
}

int open_endpoint(struct fid_domain *parent, struct fi_info *info, struct fid_ep **made, void *context) {
  static struct fi_ops fid_ops = {sizeof fid_ops, close_endpoint, bind_endpoint, control_endpoint};
  static struct fi_ops_ep ops = {.size = sizeof ops, .setopt = set_option};
  static struct fi_ops_cm cm = {.size = sizeof cm, .getname = get_name};
  static struct fi_ops_msg msg = {.size = sizeof msg, .recv = post_receive, .send = post_send, .inject = post_inject};
  static struct fi_ops_rma rma = {.size = sizeof rma, .read = post_read};
  struct domain *domain = (struct domain *)parent;
  LOCK(domain);
  struct endpoint *endpoint = calloc(1, sizeof *endpoint);
  *endpoint = (struct endpoint){{{FI_CLASS_EP, context, &fid_ops}, &ops, &cm, &msg, &rma}, .domain = domain, .seed = 1};
  int status = fi_endpoint(domain->real, domain->real_info, &endpoint->real, NULL);
  if (status) return free(endpoint), status;
  domain->children++;
  *made = &endpoint->shown;
  return 0;
}
