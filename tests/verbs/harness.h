/* What the cases share. They are one ordinary verbs program, which knows nothing of tensorlane. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s is false; errno is %d\n", __FILE__, __LINE__, #condition, errno); \
            exit(1); \
        } \
    } while (0)

/* Defines a case, which runs when its name is the program's argument. */
#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

enum { SIZE = 1 << 16, DEPTH = 4, INLINE = 64, QKEY = 0x1234, GRH = 40 };
enum {
    LOCAL = IBV_ACCESS_LOCAL_WRITE,
    REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
};

/* One end. Its attributes may be changed until it is connected. */
struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ibv_qp_attr attr;
    unsigned char *bytes;
};

void add_case(const char *name, void (*run)(void));
double now(void);

/* A context, a completion queue and a region of zeros that allows everything. */
struct end open_end(void);
struct ibv_qp_init_attr usual_init(struct end *end, enum ibv_qp_type type);
/* Gives it a queue pair in the state INIT. */
void add_qp(struct end *end, struct ibv_qp_init_attr init);
struct end new_end(enum ibv_qp_type type);
struct ibv_ah_attr address_of(struct end *peer);
int to_rtr(struct end *end, struct end *peer);
void to_rts(struct end *end);
void connect_ends(struct end *a, struct end *b);
void new_pair(struct end *a, struct end *b);
int set_state(struct end *end, enum ibv_qp_state state);
enum ibv_qp_state state_of(struct end *end);

struct ibv_sge entry(struct ibv_mr *mr, size_t offset, size_t length);
/* A signalled work request, whose target is the start of `remote` if there is one. */
struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *sge, struct ibv_mr *remote);
int post(struct end *end, struct ibv_send_wr wr);
int post_receive(struct end *end, uint64_t id, struct ibv_sge sge);
struct ibv_wc next_completion(struct ibv_cq *cq);
/* Posts it, and gives the status of the next completion. */
enum ibv_wc_status outcome(struct end *end, struct ibv_send_wr wr);
int is_readable(int fd, int milliseconds);
/* The next asynchronous event, acknowledged. */
struct ibv_async_event next_event(struct ibv_context *context);
void fill(unsigned char *bytes, size_t length);
int is_zero(const unsigned char *bytes, size_t length);
/* One of the files in the port's hw_counters. */
long counter(const char *name);
