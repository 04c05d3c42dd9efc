// A stand-in for libfabric.so.1 that poses as the provider cxi or efa over the real library's tcp
// provider. tcp forgives what those do not, so this demands their modes, takes every liberty that
// their manual pages allow, and aborts with "ofi check:" and the rule at the first that is broken.
//
//   OFI_CHECK_POSE        cxi or efa
//   OFI_CHECK_INTERFACE   the interface that carries the traffic (default lo)
//   OFI_CHECK_STUCK       "refuse" or "block": what closing does to an endpoint that has a read in flight
#pragma once

#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition, rule)                  \
  do {                                            \
    if (!(condition)) {                           \
      fprintf(stderr, "ofi check: %s\n", (rule)); \
      abort();                                    \
    }                                             \
  } while (0)

// Holds a domain's lock to the end of the block.
#define LOCK(domain) \
  __attribute__((cleanup(unlock))) pthread_mutex_t *held = (pthread_mutex_lock(&(domain)->lock), &(domain)->lock)

static inline void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

struct fabric {
  struct fid_fabric shown;
  struct fid_fabric *real;
};

struct domain {
  struct fid_domain shown;
  struct fid_domain *real;
  pthread_mutex_t lock;
  // What the program was promised, and what tcp was opened with.
  struct fi_info *info, *real_info;
  bool is_efa;
  struct region *regions;
  int children;
};

struct region {
  struct fid_mr shown;
  struct fid_mr *real;
  struct domain *domain;
  struct region *next;
  const char *start;
  size_t len;
  uint64_t access, key;
  struct endpoint *bound;
  bool is_enabled;
  // The operations in flight that name it.
  int users;
};

struct endpoint {
  struct fid_ep shown;
  struct fid_ep *real;
  struct domain *domain;
  struct queue *queue;
  struct events *events;
  struct operation *operations;
  bool is_enabled;
  int regions;
  unsigned seed;
};

int open_events(struct fid_fabric *, struct fi_eq_attr *, struct fid_eq **, void *);
int open_queue(struct fid_domain *, struct fi_cq_attr *, struct fid_cq **, void *);
int open_endpoint(struct fid_domain *, struct fi_info *, struct fid_ep **, void *);
int try_wait(struct fid_fabric *, struct fid **, int);
