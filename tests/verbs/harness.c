#include "harness.h"

#include <poll.h>
#include <time.h>

/* Long enough that only a hang reaches it. */
enum { PATIENCE = 60, MAX_CASES = 100 };

static struct {
    const char *name;
    void (*run)(void);
} cases[MAX_CASES];
static int count;

void add_case(const char *name, void (*run)(void)) {
    CHECK(count < MAX_CASES);
    cases[count].name = name;
    cases[count++].run = run;
}

/* With no argument it lists the cases. */
int main(int argc, char **argv) {
    alarm(PATIENCE);
    for (int i = 0; i < count; i++) {
        if (argc == 1) {
            puts(cases[i].name);
        } else if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run();
            return 0;
        }
    }
    return argc > 1;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

struct end open_end(void) {
    struct end end = {0};
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    CHECK(end.context = ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    CHECK(end.pd = ibv_alloc_pd(end.context));
    CHECK(end.channel = ibv_create_comp_channel(end.context));
    CHECK(end.cq = ibv_create_cq(end.context, 4 * DEPTH, &cases, end.channel, 0));
    end.bytes = memset(aligned_alloc(4096, SIZE), 0, SIZE);
    CHECK(end.mr = ibv_reg_mr(end.pd, end.bytes, SIZE, LOCAL | REMOTE));
    end.attr = (struct ibv_qp_attr){
        .port_num = 1, .qkey = QKEY, .qp_access_flags = REMOTE, .path_mtu = IBV_MTU_1024,
        .rq_psn = 0xfffffe, .sq_psn = 0xfffffe, .max_rd_atomic = DEPTH, .max_dest_rd_atomic = DEPTH,
        .min_rnr_timer = 1, .timeout = 19, .retry_cnt = 6, .rnr_retry = 7,
    };
    return end;
}

struct ibv_qp_init_attr usual_init(struct end *end, enum ibv_qp_type type) {
    struct ibv_qp_cap cap = {DEPTH, DEPTH, 3, 3, INLINE};
    return (struct ibv_qp_init_attr){.send_cq = end->cq, .recv_cq = end->cq, .cap = cap, .qp_type = type};
}

void add_qp(struct end *end, struct ibv_qp_init_attr init) {
    CHECK(end->qp = ibv_create_qp(end->pd, &init));
    CHECK(set_state(end, IBV_QPS_INIT) == 0);
}

struct end new_end(enum ibv_qp_type type) {
    struct end end = open_end();
    add_qp(&end, usual_init(&end, type));
    return end;
}

struct ibv_ah_attr address_of(struct end *peer) {
    struct ibv_ah_attr address = {.is_global = 1, .port_num = 1};
    address.grh.hop_limit = 1;
    CHECK(ibv_query_gid(peer->context, peer->attr.port_num, address.grh.sgid_index, &address.grh.dgid) == 0);
    return address;
}

int set_state(struct end *end, enum ibv_qp_state state) {
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                (end->qp->qp_type == IBV_QPT_RC ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    end->attr.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attr, mask);
}

int to_rtr(struct end *end, struct end *peer) {
    end->attr.qp_state = IBV_QPS_RTR;
    end->attr.ah_attr = address_of(peer);
    end->attr.ah_attr.port_num = end->attr.port_num;
    end->attr.dest_qp_num = peer->qp->qp_num;
    return ibv_modify_qp(end->qp, &end->attr, end->qp->qp_type == IBV_QPT_RC ? TO_RTR : IBV_QP_STATE);
}

void to_rts(struct end *end) {
    int mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
    if (end->qp->qp_type == IBV_QPT_RC)
        mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    end->attr.qp_state = IBV_QPS_RTS;
    CHECK(ibv_modify_qp(end->qp, &end->attr, mask) == 0);
}

void connect_ends(struct end *a, struct end *b) {
    CHECK(to_rtr(a, b) == 0 && to_rtr(b, a) == 0);
    to_rts(a);
    to_rts(b);
}

void new_pair(struct end *a, struct end *b) {
    *a = new_end(IBV_QPT_RC);
    *b = new_end(IBV_QPT_RC);
    connect_ends(a, b);
}

enum ibv_qp_state state_of(struct end *end) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init) == 0);
    return attr.qp_state;
}

struct ibv_sge entry(struct ibv_mr *mr, size_t offset, size_t length) {
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *sge, struct ibv_mr *remote) {
    struct ibv_send_wr wr = {.opcode = opcode, .sg_list = sge, .num_sge = !!sge, .send_flags = IBV_SEND_SIGNALED};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic.remote_addr = (uintptr_t)remote->addr;
        wr.wr.atomic.rkey = remote->rkey;
        wr.wr.atomic.compare_add = 1;
    } else if (remote) {
        wr.wr.rdma.remote_addr = (uintptr_t)remote->addr;
        wr.wr.rdma.rkey = remote->rkey;
    }
    return wr;
}

int post(struct end *end, struct ibv_send_wr wr) {
    struct ibv_send_wr *bad = NULL;
    int error = ibv_post_send(end->qp, &wr, &bad);
    CHECK(!error == !bad);
    return error;
}

int post_receive(struct end *end, uint64_t id, struct ibv_sge sge) {
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
    struct ibv_recv_wr *bad = NULL;
    int error = end->qp->srq ? ibv_post_srq_recv(end->qp->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad);
    CHECK(bad == (error ? &wr : NULL));
    return error;
}

struct ibv_wc next_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int found;
    while ((found = ibv_poll_cq(cq, 1, &wc)) == 0) {}
    CHECK(found == 1);
    return wc;
}

enum ibv_wc_status outcome(struct end *end, struct ibv_send_wr wr) {
    CHECK(post(end, wr) == 0);
    return next_completion(end->cq).status;
}

int is_readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){fd, POLLIN}, 1, milliseconds) == 1;
}

struct ibv_async_event next_event(struct ibv_context *context) {
    struct ibv_async_event event;
    CHECK(is_readable(context->async_fd, -1) && ibv_get_async_event(context, &event) == 0);
    ibv_ack_async_event(&event);
    return event;
}

void fill(unsigned char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) bytes[i] = i % 251 + 1;
}

int is_zero(const unsigned char *bytes, size_t length) {
    return bytes[0] == 0 && !memcmp(bytes, bytes + 1, length - 1);
}

long counter(const char *name) {
    char path[200];
    long total;
    snprintf(path, sizeof path, "/sys/class/infiniband/softroce0/ports/1/hw_counters/%s", name);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%ld", &total) == 1);
    fclose(file);
    return total;
}
