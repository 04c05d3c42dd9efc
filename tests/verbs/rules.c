/* What a wrong program is told. */
#include "harness.h"

#include <sys/mman.h>

static const enum ibv_wr_opcode ONE_SIDED[] = {IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_ATOMIC_FETCH_AND_ADD};
static const int NEEDED[] = {IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC};

/* The request must fail so at both ends, and change nothing. */
static void is_refused(struct end *a, struct end *b, struct ibv_send_wr wr, enum ibv_wc_status status) {
    fill(a->bytes, SIZE);
    CHECK(post_receive(b, 5, entry(b->mr, 0, 8)) == 0 && outcome(a, wr) == status);
    struct ibv_async_event event = next_event(b->context);
    CHECK(event.event_type == (status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR));
    CHECK(event.element.qp == b->qp && next_completion(b->cq).status == IBV_WC_WR_FLUSH_ERR);
    CHECK(state_of(a) == IBV_QPS_ERR && state_of(b) == IBV_QPS_ERR && is_zero(b->bytes, SIZE) && a->bytes[0] == 1);
}

CASE(remote_keys_ranges_rights_and_domains) {
    enum { KEY, DEREGISTERED, PAST_THE_END, BEFORE_THE_START, RIGHTS, DOMAIN, FAULTS };
    for (int op = 0; op < 3; op++) {
        for (int fault = 0; fault < FAULTS; fault++) {
            struct end a, b;
            new_pair(&a, &b);
            struct ibv_sge sge = entry(a.mr, 0, op == 2 ? 8 : 3000);
            struct ibv_pd *pd = fault == DOMAIN ? ibv_alloc_pd(b.context) : b.pd;
            int access = LOCAL | (fault == RIGHTS ? REMOTE & ~NEEDED[op] : REMOTE);
            struct ibv_mr *mr = ibv_reg_mr(pd, b.bytes + 4096, sge.length - (fault == PAST_THE_END), access);
            CHECK(mr);
            struct ibv_mr named = *mr;
            named.rkey ^= fault == KEY;
            named.addr -= fault == BEFORE_THE_START ? 8 : 0;
            if (fault == DEREGISTERED) CHECK(ibv_dereg_mr(mr) == 0);
            is_refused(&a, &b, request(ONE_SIDED[op], &sge, &named), IBV_WC_REM_ACCESS_ERR);
        }
    }
}

CASE(a_queue_pairs_own_access_flags) {
    for (int op = 0; op < 3; op++) {
        struct end a = new_end(IBV_QPT_RC);
        struct end b = open_end();
        b.attr.qp_access_flags &= ~NEEDED[op];
        add_qp(&b, usual_init(&b, IBV_QPT_RC));
        connect_ends(&a, &b);
        struct ibv_sge sge = entry(a.mr, 0, 8);
        is_refused(&a, &b, request(ONE_SIDED[op], &sge, b.mr), IBV_WC_REM_INV_REQ_ERR);
    }
}

CASE(a_misaligned_atomic) {
    struct end a, b;
    new_pair(&a, &b);
    struct ibv_sge sge = entry(a.mr, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, b.mr);
    wr.wr.atomic.remote_addr += 4;
    is_refused(&a, &b, wr, IBV_WC_REM_INV_REQ_ERR);
}

CASE(local_keys_ranges_rights_and_domains) {
    enum { KEY, PAST_THE_END, DOMAIN, RIGHTS, FAULTS };
    for (int fault = 0; fault < FAULTS; fault++) {
        struct end a, b;
        new_pair(&a, &b);
        struct ibv_mr *mr = ibv_reg_mr(fault == DOMAIN ? ibv_alloc_pd(a.context) : a.pd, a.bytes, 100, fault == RIGHTS ? 0 : LOCAL);
        CHECK(mr);
        struct ibv_sge sge = entry(mr, 0, 100 + (fault == PAST_THE_END));
        sge.lkey ^= fault == KEY;
        struct ibv_send_wr wr = request(fault == RIGHTS ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, &sge, b.mr);
        /* A failure is reported whether or not it was signalled. */
        wr.send_flags = 0;
        CHECK(outcome(&a, wr) == IBV_WC_LOC_PROT_ERR && state_of(&a) == IBV_QPS_ERR);
        CHECK(outcome(&a, request(IBV_WR_SEND, NULL, NULL)) == IBV_WC_WR_FLUSH_ERR);
    }
}

CASE(a_receive_that_is_too_short_or_not_writable) {
    for (int is_short = 0; is_short < 2; is_short++) {
        struct end a, b;
        new_pair(&a, &b);
        fill(a.bytes, SIZE);
        struct ibv_mr *mr = is_short ? b.mr : ibv_reg_mr(b.pd, b.bytes, SIZE, 0);
        CHECK(post_receive(&b, 1, entry(mr, 0, 3000 - is_short)) == 0 && post_receive(&b, 2, entry(b.mr, 0, 8)) == 0);
        struct ibv_sge sge = entry(a.mr, 0, 3000);
        CHECK(outcome(&a, request(IBV_WR_SEND, &sge, NULL)) == (is_short ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR));
        struct ibv_wc wc = next_completion(b.cq);
        CHECK(wc.wr_id == 1 && wc.status == (is_short ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR));
        CHECK(next_completion(b.cq).status == IBV_WC_WR_FLUSH_ERR && b.bytes[is_short ? 2999 : 0] == 0);
    }
}

CASE(a_receiver_that_is_not_ready) {
    for (int retries = 0; retries < 7; retries += 3) {
        struct end a = new_end(IBV_QPT_RC);
        struct end b = new_end(IBV_QPT_RC);
        a.attr.rnr_retry = retries;
        connect_ends(&a, &b);
        enum ibv_wr_opcode opcode = retries ? IBV_WR_SEND : IBV_WR_RDMA_WRITE_WITH_IMM;
        CHECK(outcome(&a, request(opcode, NULL, NULL)) == IBV_WC_RNR_RETRY_EXC_ERR);
        CHECK(state_of(&a) == IBV_QPS_ERR && state_of(&b) == IBV_QPS_RTS);
    }
}

CASE(a_peer_that_never_answers) {
    struct end a = new_end(IBV_QPT_RC);
    struct end b = new_end(IBV_QPT_RC);
    a.attr.timeout = 14;
    a.attr.retry_cnt = 2;
    CHECK(to_rtr(&a, &b) == 0);
    to_rts(&a);
    double start = now();
    CHECK(post(&a, request(IBV_WR_SEND, NULL, NULL)) == 0);
    CHECK(outcome(&a, request(IBV_WR_SEND, NULL, NULL)) == IBV_WC_RETRY_EXC_ERR && now() - start > 0.2);
    CHECK(next_completion(a.cq).status == IBV_WC_WR_FLUSH_ERR);
}

CASE(more_reads_than_the_peer_serves) {
    for (int served = 0; served < 2; served++) {
        struct end a = new_end(IBV_QPT_RC);
        struct end b = new_end(IBV_QPT_RC);
        b.attr.max_dest_rd_atomic = served;
        connect_ends(&a, &b);
        struct ibv_sge sge = entry(a.mr, 0, 8);
        struct ibv_send_wr second = request(IBV_WR_RDMA_READ, &sge, b.mr);
        struct ibv_send_wr first = second;
        first.next = &second;
        CHECK(outcome(&a, first) == (served ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR));
        CHECK(next_completion(a.cq).status == (served ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_WR_FLUSH_ERR));
    }
}

CASE(a_receive_that_an_overrun_loses_keeps_no_place) {
    struct end a = new_end(IBV_QPT_RC);
    struct end b = open_end();
    CHECK(b.cq = ibv_create_cq(b.context, 1, NULL, NULL, 0));
    struct ibv_qp_init_attr init = usual_init(&b, IBV_QPT_RC);
    CHECK(init.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {2, 1}}));
    add_qp(&b, init);
    connect_ends(&a, &b);
    for (int i = 0; i < 2; i++)
        CHECK(post_receive(&b, i, entry(b.mr, 0, 8)) == 0 && post(&a, request(IBV_WR_SEND, NULL, NULL)) == 0);
    CHECK(next_event(b.context).event_type == IBV_EVENT_CQ_ERR && set_state(&b, IBV_QPS_RESET) == 0);
    for (int i = 0; i < 3; i++) CHECK(post_receive(&b, i, entry(b.mr, 0, 8)) == (i < 2 ? 0 : ENOMEM));
}

CASE(queue_depths) {
    struct end a, b;
    new_pair(&a, &b);
    for (int i = 0; i < DEPTH; i++) CHECK(post_receive(&b, i, entry(b.mr, 0, 8)) == 0);
    CHECK(post_receive(&b, DEPTH, entry(b.mr, 0, 8)) == ENOMEM);
    struct ibv_send_wr wr = request(IBV_WR_SEND, NULL, NULL);
    for (int i = 0; i < DEPTH; i++) {
        wr.send_flags = i == 1 ? IBV_SEND_SIGNALED : 0;
        CHECK(post(&a, wr) == 0 && next_completion(b.cq).wr_id == i);
    }
    /* All have been carried out, but only a polled completion frees places. */
    wr.opcode = IBV_WR_RDMA_WRITE;
    CHECK(post(&a, wr) == ENOMEM && next_completion(a.cq).status == IBV_WC_SUCCESS);
    CHECK(post(&a, wr) == 0 && post(&a, wr) == 0 && post(&a, wr) == ENOMEM);

    struct ibv_sge list[4] = {entry(b.mr, 0, INLINE + 1)};
    wr = request(IBV_WR_SEND, list, NULL);
    wr.num_sge = 4;
    CHECK(post(&b, wr) == EINVAL);
    wr.num_sge = 1;
    wr.send_flags = IBV_SEND_INLINE;
    CHECK(post(&b, wr) == EINVAL);
}

CASE(a_completion_queue_that_overruns) {
    struct end a = open_end();
    struct end b = new_end(IBV_QPT_RC);
    CHECK(a.cq = ibv_create_cq(a.context, 1, NULL, NULL, 0));
    add_qp(&a, usual_init(&a, IBV_QPT_RC));
    connect_ends(&a, &b);
    for (int i = 0; i <= a.cq->cqe; i++) CHECK(post(&a, request(IBV_WR_RDMA_WRITE, NULL, NULL)) == 0);
    struct ibv_async_event event = next_event(a.context);
    CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == a.cq);
    CHECK(next_event(a.context).event_type == IBV_EVENT_QP_FATAL && state_of(&a) == IBV_QPS_ERR);
    CHECK(next_completion(a.cq).status == IBV_WC_SUCCESS && ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}) < 0);
}

CASE(states_and_their_attributes) {
    struct end a = new_end(IBV_QPT_RC);
    struct end b = new_end(IBV_QPT_RC);
    CHECK(post(&a, request(IBV_WR_SEND, NULL, NULL)) == EINVAL && set_state(&a, IBV_QPS_RTS) == EINVAL);
    CHECK(set_state(&b, IBV_QPS_RESET) == 0 && post_receive(&b, 0, entry(b.mr, 0, 8)) == EINVAL);
    a.attr.qp_state = IBV_QPS_RTR;
    a.attr.ah_attr = address_of(&b);
    CHECK(ibv_modify_qp(a.qp, &a.attr, TO_RTR & ~IBV_QP_MIN_RNR_TIMER) == EINVAL);
    CHECK(ibv_modify_qp(a.qp, &a.attr, TO_RTR | IBV_QP_SQ_PSN) == EINVAL);
    a.attr.ah_attr.is_global = 0;
    CHECK(ibv_modify_qp(a.qp, &a.attr, TO_RTR) == EINVAL);
    a.attr.max_dest_rd_atomic = 255;
    CHECK(to_rtr(&a, &b) == EINVAL && state_of(&a) == IBV_QPS_INIT);
    a.attr.max_dest_rd_atomic = 1;
    CHECK(to_rtr(&a, &b) == 0 && post(&a, request(IBV_WR_SEND, NULL, NULL)) == EINVAL);
}

CASE(datagrams_that_do_not_fit) {
    struct end a = new_end(IBV_QPT_UD);
    struct end b = new_end(IBV_QPT_UD);
    connect_ends(&a, &b);
    struct ibv_ah_attr address = address_of(&b);
    struct ibv_sge sge = entry(a.mr, 0, 4097);
    CHECK(post(&a, request(IBV_WR_RDMA_WRITE, &sge, b.mr)) == EINVAL);
    struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, NULL);
    CHECK(wr.wr.ud.ah = ibv_create_ah(a.pd, &address));
    wr.wr.ud.remote_qpn = b.qp->qp_num;
    wr.wr.ud.remote_qkey = QKEY;
    CHECK(outcome(&a, wr) == IBV_WC_LOC_LEN_ERR && state_of(&a) == IBV_QPS_SQE && set_state(&a, IBV_QPS_RTS) == 0);
    sge.length = 100;
    CHECK(post_receive(&b, 0, entry(b.mr, 0, GRH + 99)) == 0 && outcome(&a, wr) == IBV_WC_SUCCESS);
    CHECK(next_completion(b.cq).status == IBV_WC_LOC_LEN_ERR);
}

CASE(registering_and_the_order_of_teardown) {
    struct end a = new_end(IBV_QPT_RC);
    char *pages = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(munmap(pages + 4096, 4096) == 0);
    CHECK(!ibv_reg_mr(a.pd, pages, 4097, 0) && errno == EFAULT);
    CHECK(!ibv_reg_mr(a.pd, pages, 4096, LOCAL) && errno == EFAULT);
    CHECK(!ibv_reg_mr(a.pd, a.bytes, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
    CHECK(ibv_dereg_mr(ibv_reg_mr(a.pd, pages, 4096, IBV_ACCESS_REMOTE_READ)) == 0);
    CHECK(ibv_destroy_comp_channel(a.channel) == EBUSY && ibv_destroy_cq(a.cq) == EBUSY);
    CHECK(ibv_dealloc_pd(a.pd) == EBUSY && ibv_destroy_qp(a.qp) == 0 && ibv_dealloc_pd(a.pd) == EBUSY);
    CHECK(ibv_dereg_mr(a.mr) == 0 && ibv_dealloc_pd(a.pd) == 0 && ibv_destroy_cq(a.cq) == 0);
    CHECK(ibv_destroy_comp_channel(a.channel) == 0 && ibv_close_device(a.context) == 0);
}

CASE(a_closed_device_is_no_longer_written_to) {
    struct end a = new_end(IBV_QPT_RC);
    struct end b = new_end(IBV_QPT_RC);
    a.attr.timeout = 14;
    a.attr.retry_cnt = 0;
    connect_ends(&a, &b);
    fill(a.bytes, 8);
    struct ibv_sge sge = entry(a.mr, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, &sge, b.mr);
    CHECK(ibv_close_device(b.context) == 0 && outcome(&a, wr) == IBV_WC_RETRY_EXC_ERR && is_zero(b.bytes, 8));
}

CASE(what_the_device_lacks) {
    struct end a = new_end(IBV_QPT_UD);
    struct ibv_qp_init_attr init = usual_init(&a, IBV_QPT_UC);
    CHECK(!ibv_create_qp(a.pd, &init) && errno == EOPNOTSUPP);
    CHECK(!ibv_alloc_mw(a.pd, IBV_MW_TYPE_2) && errno == EOPNOTSUPP);
    CHECK(!ibv_reg_mr(a.pd, a.bytes, 8, IBV_ACCESS_ON_DEMAND) && errno == EOPNOTSUPP);
    CHECK(!ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, 0, 0) && errno == EOPNOTSUPP);
    CHECK(!ibv_alloc_dm(a.context, &(struct ibv_alloc_dm_attr){8}) && errno == EOPNOTSUPP);
    CHECK(ibv_attach_mcast(a.qp, &(union ibv_gid){{0xff}}, 0) == EOPNOTSUPP);
}
