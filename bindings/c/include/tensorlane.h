// tensorlane's C API. docs/c.md is its guide.
//
// This file is generated from bindings/c/src, by `make header`.
//
// A function that returns a tl_status has failed unless that is TL_OK, and tl_error_message() then says why.
// A pointer may be NULL only where its function says so. A handle that is NULL, freed or of another type is an
// error, except that freeing NULL does nothing. Any thread may make any call.

#ifndef TENSORLANE_H
#define TENSORLANE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Keeps GCC from warning that a destination which is being described has no value yet.
#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__)
#define TL_READS_NOTHING __attribute__((access(none, 1)))
#else
#define TL_READS_NOTHING
#endif

// The most axes of an array. A tensor with more is described with its outer ones joined.
#define TL_MAX_DIMS 16

// Room for any ticket, with its NUL.
#define TL_TICKET_SIZE 4097

// The most processes that can be attached at once.
#define TL_MAX_ATTACHED 4096

// A switch that ends waits, from any thread.
typedef struct tl_cancel tl_cancel;

// Ranks that make the same collective calls in the same order, from one thread at a time. After an error on any
// member, even a wrong argument, every member's calls fail with that first cause.
typedef struct tl_group tl_group;

// A send, a receive or a collective that goes on while the program does something else.
typedef struct tl_pending tl_pending;

// Keeps an array of the caller's in registered memory.
typedef struct tl_registration tl_registration;

// A hold on one version of a published set. Its publisher keeps that version until this is freed.
typedef struct tl_set tl_set;

// An array in registered memory, which other ranks can read directly. It stays valid after its world closes.
typedef struct tl_tensor tl_tensor;

// This process's place in a job.
typedef struct tl_world tl_world;

// How a call ended. The numbers are gRPC's.
typedef int tl_status;

// The type of an array's elements.
typedef int tl_dtype;

// An array in the caller's memory, or in a tensor's. It is only a description, which no call keeps.
typedef struct tl_array {
    // The element whose indexes are all 0. It may be NULL if there are no elements.
    void *data;
    tl_dtype dtype;
    // The number of axes, which is 0 for a scalar.
    int ndim;
    // The length of each axis, outermost first.
    int64_t shape[TL_MAX_DIMS];
    // The step along each axis, in bytes. If all are 0, the array is contiguous in row-major order.
    int64_t strides[TL_MAX_DIMS];
} tl_array;

// The program's all-gather. It puts the `size` bytes at each rank's `ours` into `all`, in the order of the
// ranks, and returns 0 if it succeeds.
typedef int (*tl_all_gather_fn)(const void *ours, void *all, size_t size, void *context);

// The program's broadcast. It overwrites the `size` bytes at `bytes` with rank 0's, and returns 0 if it
// succeeds.
typedef int (*tl_broadcast_fn)(void *bytes, size_t size, void *context);

// The terms of a ticket. With zeros it lasts as long as the job, and leads to where the job listens. For a job
// on one host that is only loopback, and the ticket says so.
typedef struct tl_invitation {
    // Nobody can attach with it after so many seconds, unless this is 0.
    double expires_in;
    // NULL, or where rank 0 is to listen: an address or a name of its host, which may have a port.
    const char *address;
    // NULL, or an interface of rank 0's host on which it is to listen, such as "ib0".
    const char *interface_name;
} tl_invitation;

// What was received, or is waiting.
typedef struct tl_envelope {
    // The rank that sent it, or -1 if the call was not a receive or a probe.
    int source;
    tl_dtype dtype;
    int ndim;
    int64_t shape[TL_MAX_DIMS];
    // The number of elements, or of records.
    int64_t count;
    // The result of a pending call that makes a tensor, which the caller must free. Otherwise NULL.
    struct tl_tensor *tensor;
} tl_envelope;

// The ranks that a call from any rank accepts. A NULL pointer to this, like one of zeros, means all of them.
typedef struct tl_sources {
    // `count` ranks, or NULL for all.
    const int *ranks;
    size_t count;
    // Whether the call fails, when nothing is waiting, if any one of them has died, gone silent or left.
    // Otherwise it fails only when no sender is left.
    bool fail_on_loss;
} tl_sources;

// Is told how a pending call ended. tl_error_message explains a failure, and `envelope` is as tl_wait gives it.
typedef void (*tl_callback)(tl_status status, const struct tl_envelope *envelope, void *context);

// Some indexes along one axis of an array, with the whole of every other axis.
typedef struct tl_part {
    int axis;
    // The indexes from `start` up to `stop`, if `indexes` is NULL.
    int64_t start;
    int64_t stop;
    // Otherwise these `count`, in this order.
    const int64_t *indexes;
    size_t count;
} tl_part;

// How a reduction combines the members' elements.
typedef int tl_op;

// It succeeded.
#define TL_OK 0

// The caller gave it up.
#define TL_CANCELLED 1

// An argument or a setting is wrong.
#define TL_INVALID_ARGUMENT 3

// The time allowed ran out.
#define TL_DEADLINE_EXCEEDED 4

// Nothing has that name or version.
#define TL_NOT_FOUND 5

// The name is taken.
#define TL_ALREADY_EXISTS 6

// A secret or a permission was refused.
#define TL_PERMISSION_DENIED 7

// A limit was reached.
#define TL_RESOURCE_EXHAUSTED 8

// The call is not possible now, as after the world's close or in a forked child.
#define TL_FAILED_PRECONDITION 9

// A rank called tl_abort, or gave the transfer up.
#define TL_ABORTED 10

// There is nothing more to read.
#define TL_OUT_OF_RANGE 11

// This build cannot do what was asked.
#define TL_UNIMPLEMENTED 12

// The system, a peer or the library broke its contract.
#define TL_INTERNAL 13

// A rank has died, gone silent or left.
#define TL_UNAVAILABLE 14

// Data was lost or damaged.
#define TL_DATA_LOSS 15

#define TL_FLOAT32 1

#define TL_FLOAT64 2

#define TL_INT32 3

#define TL_UINT8 4

#define TL_INT16 5

#define TL_INT8 6

// Strings from Rust. They can be probed and received as a tensor, but have no array.
#define TL_STRING 7

#define TL_COMPLEX64 8

#define TL_INT64 9

#define TL_BOOL 10

#define TL_BFLOAT16 14

#define TL_UINT16 17

#define TL_COMPLEX128 18

#define TL_FLOAT16 19

#define TL_UINT32 22

#define TL_UINT64 23

#define TL_FLOAT8_E5M2 24

#define TL_FLOAT8_E4M3FN 25

#define TL_FLOAT8_E4M3FNUZ 26

#define TL_FLOAT8_E4M3B11FNUZ 27

#define TL_FLOAT8_E5M2FNUZ 28

#define TL_FLOAT8_E4M3 64

#define TL_FLOAT8_E3M4 65

#define TL_FLOAT8_E8M0FNU 66

// The bytes of structs. The last axis is the size of one.
#define TL_RECORD 80

// Integers wrap around.
#define TL_SUM 1

#define TL_PRODUCT 2

// NaN if any is. Of bools, whether all are true.
#define TL_MIN 3

// NaN if any is. Of bools, whether any is true.
#define TL_MAX 4

// Not for integers.
#define TL_MEAN 5

#define TL_BAND 6

#define TL_BOR 7

#define TL_BXOR 8

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// One line on this thread's last failure. It is empty before the first, and changes at the next.
const char *tl_error_message(void);

// The rank whose death, silence or failure caused this thread's last failure, or -1 if none did.
int tl_error_rank(void);

// The name of a status, such as "TL_UNAVAILABLE".
const char *tl_status_name(tl_status status);

// Makes `message` this thread's last failure, and returns TL_INVALID_ARGUMENT. It is for wrappers of this API.
tl_status tl_refuse(const char *message);

// The library's version, such as "0.1.0".
const char *tl_version(void);

// The size of one element in bytes, or 0 if `dtype` is not that of an array.
size_t tl_dtype_size(tl_dtype dtype);

// Describes one element, with no axes. The functions that describe arrays check nothing: the call that is
// given the array does.
struct tl_array tl_scalar(const void *data, tl_dtype dtype) TL_READS_NOTHING;

// Describes `count` contiguous elements.
struct tl_array tl_vector(const void *data, tl_dtype dtype, int64_t count) TL_READS_NOTHING;

// Describes `count` elements that are `step` elements apart, such as a column of a matrix. A `step` of 0
// counts as 1.
struct tl_array tl_strided(const void *data, tl_dtype dtype, int64_t count, int64_t step) TL_READS_NOTHING;

// Describes a row-major matrix, or a block of one, whose rows start `leading` elements apart. A `leading` of 0
// counts as `columns`.
struct tl_array tl_matrix(const void *data,
                          tl_dtype dtype,
                          int64_t rows,
                          int64_t columns,
                          int64_t leading)
TL_READS_NOTHING;

// Describes `count` contiguous structs of `size` bytes each.
struct tl_array tl_records(const void *data, int64_t count, size_t size) TL_READS_NOTHING;

// Joins the job that this process was started in, and waits until every rank has. Outside any launcher, this is
// rank 0 of a world of one. The process is bound to its share of the host, as TENSORLANE_BIND says.
tl_status tl_join(struct tl_world **world);

// Joins as `rank` of `size` processes that `all_gather` reaches. Each of them must call this. `all_gather` is
// called a few times, on this thread and with `context`, which may be NULL. The CPU mask is left alone.
// tensorlane_mpi.h does this for an MPI communicator.
tl_status tl_join_with_all_gather(int rank,
                                  int size,
                                  tl_all_gather_fn all_gather,
                                  void *context,
                                  struct tl_world **world);

// The same with a broadcast, which is called once. If a rank other than 0 cannot join, the rest wait for
// TENSORLANE_JOIN_TIMEOUT.
tl_status tl_join_with_broadcast(int rank,
                                 int size,
                                 tl_broadcast_fn broadcast,
                                 void *context,
                                 struct tl_world **world);

// Attaches to the running job whose tl_invite gave `ticket`. The job's ranks make no call for that. This
// process gets a rank that no other has had, at or past the job's size.
tl_status tl_attach(const char *ticket, struct tl_world **world);

// Makes another world of the same ranks, which shares nothing with this one. Every rank must call it.
tl_status tl_duplicate(struct tl_world *world, struct tl_world **duplicate);

// Leaves the job, for every handle on this world, and frees this handle even if it fails. What this rank has
// sent is served until it is received, for as long as its receiver is alive or until the handle's timeout.
// Calls that are waiting on other threads fail.
tl_status tl_close(struct tl_world *world);

// Frees one handle on a world. If no other handle or group is left, the world closes in the background. An
// exit with status 0 waits for that, and for any world that is still open.
tl_status tl_world_free(struct tl_world *world);

// This process's number, from 0. It is -1 if the call fails.
int tl_rank(const struct tl_world *world);

// The number of ranks. It is -1 if the call fails.
int tl_size(const struct tl_world *world);

// Makes another handle on the same world, through which each wait fails with TL_DEADLINE_EXCEEDED after
// `seconds`. Groups, sets and pending calls wait as the handle that made them does.
tl_status tl_with_timeout(struct tl_world *world, double seconds, struct tl_world **handle);

// The same, for waits that fail with TL_CANCELLED once `cancel` has been triggered.
tl_status tl_with_cancel(struct tl_world *world, struct tl_cancel *cancel, struct tl_world **handle);

// Makes a switch.
tl_status tl_cancel_new(struct tl_cancel **cancel);

// Ends every present and future wait that uses the switch. Do not call it from a signal handler.
tl_status tl_cancel_trigger(struct tl_cancel *cancel);

// Frees a switch. Handles that use it stay valid.
tl_status tl_cancel_free(struct tl_cancel *cancel);

// Waits until every rank has come here. It goes through rank 0; in an inner loop, use tl_group_barrier.
tl_status tl_barrier(struct tl_world *world);

// Lists the ranks that have not left, died or gone silent, in order. `ranks` has room for `capacity`, and
// `count` gets how many there are.
tl_status tl_alive(struct tl_world *world, int *ranks, size_t capacity, size_t *count);

// Makes every call that depends on another rank fail with TL_ABORTED and `why`, on every rank. It kills nothing.
tl_status tl_abort(struct tl_world *world,
                   const char *why);

// Connects to another rank if need be, and gives the name of the transport, such as "shm". That is never freed.
tl_status tl_transport(struct tl_world *world,
                       int peer,
                       const char **name);

// Gives one of this rank's running totals, such as "bytes_sent" or "arena.in_use".
tl_status tl_counter(struct tl_world *world, const char *name, uint64_t *total);

// Makes a ticket, as one line of text, with which any number of processes can tl_attach to this job. `terms`
// may be NULL. `ticket` has room for `capacity` bytes, which should be TL_TICKET_SIZE.
tl_status tl_invite(struct tl_world *world, const struct tl_invitation *terms, char *ticket, size_t capacity);

// Lets nobody else attach with `ticket`. Those that have stay, until they are detached.
tl_status tl_revoke(struct tl_world *world, const char *ticket);

// Puts out an attached process, as if it had died.
tl_status tl_detach(struct tl_world *world, int rank);

// Lists the processes that are attached now, as tl_alive does the job's own ranks.
tl_status tl_attached(struct tl_world *world, int *ranks, size_t capacity, size_t *count);

// Waits for a process to attach, and gives its rank. Each is given once, even if it came before the call.
tl_status tl_next_arrival(struct tl_world *world, int *rank);

// The same for an attached process that leaves, dies, goes silent or is detached.
tl_status tl_next_departure(struct tl_world *world, int *rank);

// Waits until another process has joined in place of `rank`, and has sends, receives, new groups and barriers
// mean that one from now on. If the rank is alive and needs no accepting, it returns at once with `accepted`
// false. That may be NULL.
tl_status tl_accept(struct tl_world *world, int rank, bool *accepted);

// Lists the ranks whose replacements have joined and wait to be accepted, as tl_alive does.
tl_status tl_restarted(struct tl_world *world, int *ranks, size_t capacity, size_t *count);

// How many processes had this rank before this one. It is -1 if the call fails.
int tl_restarts(const struct tl_world *world);

// Makes a tensor whose elements are whatever its memory last held. `shape` has `ndim` lengths.
tl_status tl_empty(struct tl_world *world,
                   tl_dtype dtype,
                   int ndim,
                   const int64_t *shape,
                   struct tl_tensor **tensor);

// As tl_empty, with zeros.
tl_status tl_zeros(struct tl_world *world,
                   tl_dtype dtype,
                   int ndim,
                   const int64_t *shape,
                   struct tl_tensor **tensor);

// A tensor's elements, which are contiguous in row-major order and may be written. It is NULL if the call fails.
// Any array that lies in them is known to be registered memory.
void *tl_tensor_data(const struct tl_tensor *tensor);

// Describes a tensor: its data, dtype and shape.
tl_status tl_tensor_array(const struct tl_tensor *tensor, struct tl_array *array);

// Frees a tensor. A send or a set that reads it in place keeps its memory for as long as it needs to.
tl_status tl_tensor_free(struct tl_tensor *tensor);

// Makes a long-lived, contiguous array registered memory where it is. It must stay there, and be writable, until
// tl_deregister has succeeded. Receives then land in it, and in-place sends cross a network with no copy.
tl_status tl_register(struct tl_world *world,
                      const struct tl_array *array,
                      struct tl_registration **registration);

// Makes the array an ordinary one again, and frees the handle. It waits for the sends and the sets that read the
// array in place, for the world's timeout or else TENSORLANE_PEER_TIMEOUT. If that fails, keep the array and call
// again. `registration` may be NULL.
tl_status tl_deregister(struct tl_registration *registration);

// Sends an array to rank `to` under a name of up to 1024 bytes. It does not wait for the receiver, and the array
// may be written again when it returns. Arrays that one rank sends another under one name arrive in order.
tl_status tl_send(struct tl_world *world,
                  int to,
                  const char *name,
                  const struct tl_array *array);

// As tl_send, with a pending call that ends once the receiver has the array. One of up to 1 KiB ends at once.
tl_status tl_start_send(struct tl_world *world,
                        int to,
                        const char *name,
                        const struct tl_array *array,
                        struct tl_pending **pending);

// As tl_start_send, but the receiver reads a contiguous array in registered memory where it is, with no copy at
// this end. Do not write to the array until the pending call has succeeded. Any other array is copied.
tl_status tl_start_send_in_place(struct tl_world *world,
                                 int to,
                                 const char *name,
                                 const struct tl_array *array,
                                 struct tl_pending **pending);

// Waits for the next array that `source` sends under `name`, and puts it in `into`. If the dtype or the shape
// differs, the call fails and the array waits for the next receive. A receive that fails has consumed nothing,
// but may have written to `into`.
tl_status tl_recv(struct tl_world *world,
                  int source,
                  const char *name,
                  const struct tl_array *into);

// As tl_recv, for an array of any shape that has no more elements than `into`. It fills the start of that, and
// leaves the rest. `envelope` may be NULL.
tl_status tl_recv_prefix(struct tl_world *world,
                         int source,
                         const char *name,
                         const struct tl_array *into,
                         struct tl_envelope *envelope);

// As tl_recv, into a new tensor of whatever dtype and shape were sent.
tl_status tl_recv_tensor(struct tl_world *world, int source, const char *name, struct tl_tensor **tensor);

// As tl_recv, from whichever rank sends under `name`. Each sender's arrays come in its order, and senders that
// have some waiting take turns. `source` gets the sender, and may be NULL.
tl_status tl_recv_any(struct tl_world *world,
                      const struct tl_sources *sources,
                      const char *name,
                      const struct tl_array *into,
                      int *source);

// As tl_recv_prefix, from any rank.
tl_status tl_recv_any_prefix(struct tl_world *world,
                             const struct tl_sources *sources,
                             const char *name,
                             const struct tl_array *into,
                             struct tl_envelope *envelope);

// As tl_recv_tensor, from any rank. `source` may be NULL.
tl_status tl_recv_any_tensor(struct tl_world *world,
                             const struct tl_sources *sources,
                             const char *name,
                             struct tl_tensor **tensor,
                             int *source);

// Starts a tl_recv. Leave the elements of `into` alone until the pending call has been waited for or freed.
tl_status tl_start_recv(struct tl_world *world,
                        int source,
                        const char *name,
                        const struct tl_array *into,
                        struct tl_pending **pending);

// Starts a tl_recv_prefix.
tl_status tl_start_recv_prefix(struct tl_world *world,
                               int source,
                               const char *name,
                               const struct tl_array *into,
                               struct tl_pending **pending);

// Starts a tl_recv_tensor. The tensor comes in the envelope of the wait.
tl_status tl_start_recv_tensor(struct tl_world *world,
                               int source,
                               const char *name,
                               struct tl_pending **pending);

// Starts a tl_recv_any.
tl_status tl_start_recv_any(struct tl_world *world,
                            const struct tl_sources *sources,
                            const char *name,
                            const struct tl_array *into,
                            struct tl_pending **pending);

// Starts a tl_recv_any_prefix.
tl_status tl_start_recv_any_prefix(struct tl_world *world,
                                   const struct tl_sources *sources,
                                   const char *name,
                                   const struct tl_array *into,
                                   struct tl_pending **pending);

// Starts a tl_recv_any_tensor.
tl_status tl_start_recv_any_tensor(struct tl_world *world,
                                   const struct tl_sources *sources,
                                   const char *name,
                                   struct tl_pending **pending);

// Says whether `source` has sent an array under `name` that no receive has taken, and describes the next. It does
// not wait, and it fails if nothing is waiting and that rank has gone. `envelope` may be NULL.
tl_status tl_probe(struct tl_world *world,
                   int source,
                   const char *name,
                   bool *found,
                   struct tl_envelope *envelope);

// As tl_probe, for the array that tl_recv_any would get.
tl_status tl_probe_any(struct tl_world *world,
                       const struct tl_sources *sources,
                       const char *name,
                       bool *found,
                       struct tl_envelope *envelope);

// As tl_probe, but it sleeps until there is an array.
tl_status tl_wait_probe(struct tl_world *world, int source, const char *name, struct tl_envelope *envelope);

// As tl_probe_any, but it sleeps until there is an array.
tl_status tl_wait_probe_any(struct tl_world *world,
                            const struct tl_sources *sources,
                            const char *name,
                            struct tl_envelope *envelope);

// Waits for a pending call, frees it and sets `*pending` to NULL. If the timeout or the cancellation of the handle
// that started it ends the wait, a receive has consumed nothing and a collective fails its group. `envelope` may be
// NULL, unless the call makes a tensor.
tl_status tl_wait(struct tl_pending **pending,
                  struct tl_envelope *envelope);

// Says whether tl_wait would return at once.
tl_status tl_is_ready(const struct tl_pending *pending, bool *ready);

// Sleeps until one of `count` pending calls has ended, well or not, and gives the index of the one that ended first.
// Call tl_wait on that for its result. Handles that are NULL are skipped, and the calls may be of different
// worlds. The shortest timeout of their handles ends the wait, and the calls then go on.
tl_status tl_wait_any(size_t count,
                      struct tl_pending *const *pendings,
                      size_t *index);

// As tl_wait_any, but it fails with TL_DEADLINE_EXCEEDED after `seconds`. All the calls then go on.
tl_status tl_wait_any_timeout(size_t count,
                              struct tl_pending *const *pendings,
                              double seconds,
                              size_t *index);

// Sleeps until all have ended, and then does tl_wait on each that is not NULL. `envelopes` has room for `count`,
// or is NULL. It fails as soon as one call does, or as tl_wait_any would. Only a call that has been freed, and set
// to NULL, has then ended, and the others go on.
tl_status tl_wait_all(size_t count,
                      struct tl_pending **pendings,
                      struct tl_envelope *envelopes);

// Has `callback` run when the call ends, with no call on the program's part, and frees the handle. It runs on the
// world's thread for callbacks, where it may make calls. `context` may be NULL. No timeout applies: the call goes on
// until it ends, its peer is lost or the world closes.
tl_status tl_on_completion(struct tl_pending **pending,
                           tl_callback callback,
                           void *context);

// Frees a pending call without its result. A receive is cancelled, and has consumed nothing. A send goes on. A
// collective is waited for, since the other members depend on it.
tl_status tl_pending_free(struct tl_pending *pending);

// Lets any rank read copies of `count` named arrays as one set, with no call on this rank's part. It replaces any
// lower version of `name`, which ranks that have it open keep.
tl_status tl_publish(struct tl_world *world,
                     const char *name,
                     uint64_t version,
                     size_t count,
                     const char *const *names,
                     const struct tl_array *arrays);

// As tl_publish, but contiguous arrays in registered memory are read where they are, and must never be written again.
tl_status tl_publish_in_place(struct tl_world *world,
                              const char *name,
                              uint64_t version,
                              size_t count,
                              const char *const *names,
                              const struct tl_array *arrays);

// Stops publishing `name`. `was_published` may be NULL.
tl_status tl_withdraw(struct tl_world *world, const char *name, bool *was_published);

// Takes hold of the version of `name` that `source` publishes now. It fails with TL_NOT_FOUND if there is none.
tl_status tl_open(struct tl_world *world,
                  int source,
                  const char *name,
                  struct tl_set **set);

// As tl_open, if that is this version.
tl_status tl_open_version(struct tl_world *world,
                          int source,
                          const char *name,
                          uint64_t version,
                          struct tl_set **set);

// As tl_open, but it waits for this version or a later one.
tl_status tl_open_at_least(struct tl_world *world,
                           int source,
                           const char *name,
                           uint64_t version,
                           struct tl_set **set);

// Gives a set's version and its number of arrays. Either pointer may be NULL.
tl_status tl_set_info(const struct tl_set *set, uint64_t *version, size_t *count);

// Describes the array at `index`, in the order in which they were published. Its name lasts as the set does.
// `name` and `envelope` may be NULL.
tl_status tl_set_entry(const struct tl_set *set,
                       size_t index,
                       const char **name,
                       struct tl_envelope *envelope);

// Reads one of a set's arrays into `into`, which has its dtype and shape. With a `part` that is not NULL, it reads
// only that. The publisher is not told.
tl_status tl_fetch(const struct tl_set *set,
                   const char *name,
                   const struct tl_part *part,
                   const struct tl_array *into);

// As tl_fetch, into a new tensor.
tl_status tl_fetch_tensor(const struct tl_set *set,
                          const char *name,
                          const struct tl_part *part,
                          struct tl_tensor **tensor);

// As tl_fetch of `count` whole arrays, whose reads overlap.
tl_status tl_fetch_all(const struct tl_set *set,
                       size_t count,
                       const char *const *names,
                       const struct tl_array *arrays);

// Lets the publisher free the version, once no other reader has it.
tl_status tl_set_free(struct tl_set *set);

// As tl_refuse, in place of a collective call. It fails the group, so that no member waits for this one.
tl_status tl_group_refuse(struct tl_group *group, const char *message);

// Makes the group of these `count` ranks, in this order, or of all if `ranks` is NULL and `count` is 0. Each member
// gives the same name and ranks, and need not wait for the others.
tl_status tl_group_new(struct tl_world *world,
                       const char *name,
                       const int *ranks,
                       size_t count,
                       struct tl_group **group);

// Makes the group of the members that give the same `color`, in the order of their keys. Every member must call
// it. One that gives a negative color gets NULL.
tl_status tl_group_split(struct tl_group *group,
                         int color,
                         int key,
                         struct tl_group **part);

// Makes another handle on the same group, through which each call fails after `seconds` and names the ranks that
// had not come.
tl_status tl_group_with_timeout(struct tl_group *group,
                                double seconds,
                                struct tl_group **handle);

// This rank's place in the group, which is what a root is. It is -1 if the call fails.
int tl_group_index(const struct tl_group *group);

// The number of members. It is -1 if the call fails.
int tl_group_size(const struct tl_group *group);

// The rank in the world of the member at `index`. It is -1 if the call fails.
int tl_group_rank(const struct tl_group *group, int index);

// Frees a handle on a group.
tl_status tl_group_free(struct tl_group *group);

// Waits until every member has called it.
tl_status tl_group_barrier(struct tl_group *group);

// Combines the members' inputs, element by element, into each one's `output`. Every member gets the same bits.
// To reduce in place, give one array as both.
tl_status tl_all_reduce(struct tl_group *group,
                        const struct tl_array *input,
                        const struct tl_array *output,
                        tl_op op);

// As tl_all_reduce, but only the member at index `root` gets the result. The others' `output` may be NULL.
tl_status tl_reduce(struct tl_group *group,
                    const struct tl_array *input,
                    const struct tl_array *output,
                    tl_op op,
                    int root);

// Combines the inputs of the members up to and including this one.
tl_status tl_scan(struct tl_group *group,
                  const struct tl_array *input,
                  const struct tl_array *output,
                  tl_op op);

// Combines the inputs of the members before this one. The first member gets zeros.
tl_status tl_exclusive_scan(struct tl_group *group,
                            const struct tl_array *input,
                            const struct tl_array *output,
                            tl_op op);

// Gives the TL_MIN or the TL_MAX of each element in `output`, and its location in `found_at`, which is of TL_INT64.
// That is the index of the member that had it, unless `locations` gives one for each element. `locations` may be
// NULL. All four have one shape.
tl_status tl_all_reduce_loc(struct tl_group *group,
                            const struct tl_array *input,
                            const struct tl_array *locations,
                            const struct tl_array *output,
                            const struct tl_array *found_at,
                            tl_op op);

// Copies the root's array into every other member's.
tl_status tl_broadcast(struct tl_group *group, const struct tl_array *array, int root);

// Puts the members' inputs one after another in each one's `output`. That is contiguous with as many elements, or
// has their shape under a new first axis.
tl_status tl_all_gather(struct tl_group *group,
                        const struct tl_array *input,
                        const struct tl_array *output);

// As tl_all_gather, but only `root` gets the result. The others' `output` may be NULL.
tl_status tl_gather(struct tl_group *group,
                    const struct tl_array *input,
                    const struct tl_array *output,
                    int root);

// Cuts the first axis of the root's `input` into equal parts, and gives part i to member i. The others' `input` may
// be NULL.
tl_status tl_scatter(struct tl_group *group,
                     const struct tl_array *input,
                     const struct tl_array *output,
                     int root);

// As tl_all_reduce, but each member gets only its part of the first axis.
tl_status tl_reduce_scatter(struct tl_group *group,
                            const struct tl_array *input,
                            const struct tl_array *output,
                            tl_op op);

// Cuts the first axis into equal parts, and sends part i to member i. Part i of `output` is what that member sent.
tl_status tl_all_to_all(struct tl_group *group,
                        const struct tl_array *input,
                        const struct tl_array *output);

// Joins the members' inputs along the first axis, in which alone they may differ, into a new tensor. `received` gets
// how many rows are from each member, and may be NULL.
tl_status tl_all_gatherv(struct tl_group *group,
                         const struct tl_array *input,
                         int64_t *received,
                         struct tl_tensor **tensor);

// As tl_all_gatherv, but only `root` gets the result. The others get NULL.
tl_status tl_gatherv(struct tl_group *group,
                     const struct tl_array *input,
                     int root,
                     int64_t *received,
                     struct tl_tensor **tensor);

// As tl_scatter, but member i gets `counts[i]` rows. The others' `input` and `counts` may be NULL.
tl_status tl_scatterv(struct tl_group *group,
                      const struct tl_array *input,
                      const int64_t *counts,
                      const struct tl_array *output,
                      int root);

// As tl_reduce_scatter, but member i gets `counts[i]` rows. All give the same counts.
tl_status tl_reduce_scatterv(struct tl_group *group,
                             const struct tl_array *input,
                             const int64_t *counts,
                             const struct tl_array *output,
                             tl_op op);

// Sends the next `counts[i]` rows to each member i in turn. The new tensor has the rows that the members sent this
// one, in their order. `received` gets how many are from each, and may be NULL.
tl_status tl_all_to_allv(struct tl_group *group,
                         const struct tl_array *input,
                         const int64_t *counts,
                         int64_t *received,
                         struct tl_tensor **tensor);

// Starts a tl_group_barrier. Each collective call has such a form. It matches the other members' next call, started
// or not. Leave the elements of its arrays alone until the pending call has been waited for or freed.
tl_status tl_start_group_barrier(struct tl_group *group,
                                 struct tl_pending **pending);

// Starts a tl_all_reduce.
tl_status tl_start_all_reduce(struct tl_group *group,
                              const struct tl_array *input,
                              const struct tl_array *output,
                              tl_op op,
                              struct tl_pending **pending);

// Starts a tl_reduce.
tl_status tl_start_reduce(struct tl_group *group,
                          const struct tl_array *input,
                          const struct tl_array *output,
                          tl_op op,
                          int root,
                          struct tl_pending **pending);

// Starts a tl_scan.
tl_status tl_start_scan(struct tl_group *group,
                        const struct tl_array *input,
                        const struct tl_array *output,
                        tl_op op,
                        struct tl_pending **pending);

// Starts a tl_exclusive_scan.
tl_status tl_start_exclusive_scan(struct tl_group *group,
                                  const struct tl_array *input,
                                  const struct tl_array *output,
                                  tl_op op,
                                  struct tl_pending **pending);

// Starts a tl_all_reduce_loc.
tl_status tl_start_all_reduce_loc(struct tl_group *group,
                                  const struct tl_array *input,
                                  const struct tl_array *locations,
                                  const struct tl_array *output,
                                  const struct tl_array *found_at,
                                  tl_op op,
                                  struct tl_pending **pending);

// Starts a tl_broadcast.
tl_status tl_start_broadcast(struct tl_group *group,
                             const struct tl_array *array,
                             int root,
                             struct tl_pending **pending);

// Starts a tl_all_gather.
tl_status tl_start_all_gather(struct tl_group *group,
                              const struct tl_array *input,
                              const struct tl_array *output,
                              struct tl_pending **pending);

// Starts a tl_gather.
tl_status tl_start_gather(struct tl_group *group,
                          const struct tl_array *input,
                          const struct tl_array *output,
                          int root,
                          struct tl_pending **pending);

// Starts a tl_scatter.
tl_status tl_start_scatter(struct tl_group *group,
                           const struct tl_array *input,
                           const struct tl_array *output,
                           int root,
                           struct tl_pending **pending);

// Starts a tl_reduce_scatter.
tl_status tl_start_reduce_scatter(struct tl_group *group,
                                  const struct tl_array *input,
                                  const struct tl_array *output,
                                  tl_op op,
                                  struct tl_pending **pending);

// Starts a tl_all_to_all.
tl_status tl_start_all_to_all(struct tl_group *group,
                              const struct tl_array *input,
                              const struct tl_array *output,
                              struct tl_pending **pending);

// Starts a tl_all_gatherv. The tensor comes in the envelope of the wait, which also fills `received`.
tl_status tl_start_all_gatherv(struct tl_group *group,
                               const struct tl_array *input,
                               int64_t *received,
                               struct tl_pending **pending);

// Starts a tl_gatherv. The tensor comes in the envelope of the wait, which also fills `received`.
tl_status tl_start_gatherv(struct tl_group *group,
                           const struct tl_array *input,
                           int root,
                           int64_t *received,
                           struct tl_pending **pending);

// Starts a tl_scatterv.
tl_status tl_start_scatterv(struct tl_group *group,
                            const struct tl_array *input,
                            const int64_t *counts,
                            const struct tl_array *output,
                            int root,
                            struct tl_pending **pending);

// Starts a tl_reduce_scatterv.
tl_status tl_start_reduce_scatterv(struct tl_group *group,
                                   const struct tl_array *input,
                                   const int64_t *counts,
                                   const struct tl_array *output,
                                   tl_op op,
                                   struct tl_pending **pending);

// Starts a tl_all_to_allv. The tensor comes in the envelope of the wait, which also fills `received`.
tl_status tl_start_all_to_allv(struct tl_group *group,
                               const struct tl_array *input,
                               const int64_t *counts,
                               int64_t *received,
                               struct tl_pending **pending);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENSORLANE_H */
