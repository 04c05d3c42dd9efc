/* What a right program can do. */
#include "harness.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>

CASE(scatter_lists_and_immediate_data) {
    struct end a, b;
    new_pair(&a, &b);
    fill(a.bytes, SIZE);
    struct ibv_sge from[] = {entry(a.mr, 9000, 1), entry(a.mr, 0, 3000), entry(a.mr, 5000, 1099)};
    struct ibv_sge into[] = {entry(b.mr, 10000, 2000), entry(b.mr, 20000, 7), entry(b.mr, 30000, 9000)};
    unsigned char whole[4100];
    whole[0] = a.bytes[9000];
    memcpy(whole + 1, a.bytes, 3000);
    memcpy(whole + 3001, a.bytes + 5000, 1099);

    struct ibv_recv_wr receive = {.wr_id = 7, .sg_list = into, .num_sge = 3};
    struct ibv_recv_wr *bad;
    CHECK(ibv_post_recv(b.qp, &receive, &bad) == 0);
    struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, from, NULL);
    wr.num_sge = 3;
    wr.imm_data = htonl(0x01020304);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
    struct ibv_wc wc = next_completion(b.cq);
    CHECK(wc.wr_id == 7 && wc.opcode == IBV_WC_RECV && wc.byte_len == 4100 && wc.qp_num == b.qp->qp_num);
    CHECK(wc.wc_flags & IBV_WC_WITH_IMM && wc.imm_data == wr.imm_data);
    CHECK(!memcmp(b.bytes + 10000, whole, 2000) && !memcmp(b.bytes + 20000, whole + 2000, 7));
    CHECK(!memcmp(b.bytes + 30000, whole + 2007, 2093) && is_zero(b.bytes + 32093, 100));

    CHECK(post_receive(&b, 8, entry(b.mr, 50000, 1)) == 0);
    wr = request(IBV_WR_RDMA_WRITE_WITH_IMM, from, b.mr);
    wr.num_sge = 3;
    wr.imm_data = htonl(5);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
    wc = next_completion(b.cq);
    CHECK(wc.wr_id == 8 && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == 4100 && wc.imm_data == htonl(5));
    CHECK(!memcmp(b.bytes, whole, 4100) && is_zero(b.bytes + 4100, 100) && b.bytes[50000] == 0);

    memset(a.bytes, 0, SIZE);
    wr = request(IBV_WR_RDMA_READ, from, b.mr);
    wr.num_sge = 3;
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
    CHECK(a.bytes[9000] == whole[0] && !memcmp(a.bytes, whole + 1, 3000) && !memcmp(a.bytes + 5000, whole + 3001, 1099));
}

CASE(atomics) {
    struct end a, b;
    new_pair(&a, &b);
    uint64_t *seen = (uint64_t *)a.bytes;
    uint64_t *word = (uint64_t *)b.bytes;
    struct ibv_sge sge = entry(a.mr, 0, 8);
    *word = 0x0102030405060708;
    CHECK(outcome(&a, request(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, b.mr)) == IBV_WC_SUCCESS);
    CHECK(*seen == 0x0102030405060708 && *word == *seen + 1);
    struct ibv_send_wr swap = request(IBV_WR_ATOMIC_CMP_AND_SWP, &sge, b.mr);
    swap.wr.atomic.swap = 9;
    CHECK(outcome(&a, swap) == IBV_WC_SUCCESS && *seen == 0x0102030405060709 && *word == *seen);
    swap.wr.atomic.compare_add = *word;
    CHECK(outcome(&a, swap) == IBV_WC_SUCCESS && *seen == 0x0102030405060709 && *word == 9);
}

static void *watch(void *argument) {
    volatile uint64_t *word = argument;
    for (uint64_t seen = 0; seen != 1;) {
        seen = *word;
        CHECK(seen <= 1 || seen == UINT64_MAX);
    }
    return NULL;
}

CASE(a_written_word_is_never_seen_in_pieces) {
    struct end a, b;
    pthread_t watcher;
    new_pair(&a, &b);
    CHECK(pthread_create(&watcher, NULL, watch, b.bytes) == 0);
    struct ibv_sge sge = entry(a.mr, 0, 8);
    for (int left = 20000; left >= 0; left--) {
        *(uint64_t *)a.bytes = left ? -(uint64_t)(left % 2) : 1;
        CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, &sge, b.mr)) == IBV_WC_SUCCESS);
    }
    CHECK(pthread_join(watcher, NULL) == 0);
    fill(a.bytes, 100);
    for (int offset = 0; offset < 8; offset++) {
        for (sge.length = 1; sge.length < 26; sge.length++) {
            struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, &sge, b.mr);
            memset(b.bytes, 0, 100);
            wr.wr.rdma.remote_addr += 8 + offset;
            CHECK(outcome(&a, wr) == IBV_WC_SUCCESS && !memcmp(b.bytes + 8 + offset, a.bytes, sge.length));
            CHECK(is_zero(b.bytes, 8 + offset) && is_zero(b.bytes + 8 + offset + sge.length, 16));
        }
    }
}

CASE(empty_and_inline_messages_need_no_keys) {
    struct end a, b;
    new_pair(&a, &b);
    CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, NULL, NULL)) == IBV_WC_SUCCESS);
    CHECK(outcome(&a, request(IBV_WR_RDMA_READ, NULL, NULL)) == IBV_WC_SUCCESS);
    char text[] = "inline";
    struct ibv_sge sge = {(uintptr_t)text, sizeof text, 0};
    struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, NULL);
    wr.send_flags |= IBV_SEND_INLINE;
    /* No receive is posted yet, so it is sent again after the buffer has changed. */
    CHECK(post(&a, wr) == 0);
    strcpy(text, "stale");
    usleep(10000);
    CHECK(post_receive(&b, 0, entry(b.mr, 0, 100)) == 0 && next_completion(b.cq).byte_len == sizeof text);
    CHECK(!strcmp((char *)b.bytes, "inline") && next_completion(a.cq).status == IBV_WC_SUCCESS);
}

CASE(a_fence_waits_for_the_read_before_it) {
    struct end a, b;
    new_pair(&a, &b);
    fill(b.bytes, SIZE / 2);
    struct ibv_sge sge = entry(a.mr, 0, SIZE / 2);
    struct ibv_send_wr read = request(IBV_WR_RDMA_READ, &sge, b.mr);
    struct ibv_send_wr write = request(IBV_WR_RDMA_WRITE, &sge, b.mr);
    read.send_flags = 0;
    read.next = &write;
    write.send_flags |= IBV_SEND_FENCE;
    write.wr.rdma.remote_addr += SIZE / 2;
    CHECK(outcome(&a, read) == IBV_WC_SUCCESS && !memcmp(b.bytes, b.bytes + SIZE / 2, SIZE / 2));
}

CASE(a_channel_has_one_event_for_each_request) {
    struct end a, b;
    struct ibv_cq *cq;
    void *context;
    new_pair(&a, &b);
    for (int i = 0; i < 3; i++) CHECK(post_receive(&b, i, entry(b.mr, 0, 8)) == 0);
    CHECK(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK) == 0 && ibv_req_notify_cq(b.cq, 1) == 0);
    struct ibv_send_wr wr = request(IBV_WR_SEND, NULL, NULL);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS && next_completion(b.cq).wr_id == 0);
    CHECK(ibv_get_cq_event(b.channel, &cq, &context) == -1 && errno == EAGAIN);
    wr.send_flags |= IBV_SEND_SOLICITED;
    CHECK(post(&a, wr) == 0 && is_readable(b.channel->fd, -1));
    CHECK(ibv_get_cq_event(b.channel, &cq, &context) == 0 && cq == b.cq && context == b.cq->cq_context);
    ibv_ack_cq_events(cq, 1);
    CHECK(post(&a, wr) == 0 && next_completion(b.cq).wr_id == 1 && next_completion(b.cq).wr_id == 2);
    CHECK(!is_readable(b.channel->fd, 0));
}

CASE(a_shared_receive_queue_has_a_limit_and_outlives_a_failure) {
    struct end a = new_end(IBV_QPT_RC);
    struct end b = open_end();
    struct ibv_qp_init_attr init = usual_init(&b, IBV_QPT_RC);
    CHECK(init.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {3, 1}}));
    add_qp(&b, init);
    connect_ends(&a, &b);
    for (int i = 0; i < 3; i++) CHECK(post_receive(&b, i, entry(b.mr, 0, 8)) == 0);
    CHECK(post_receive(&b, 3, entry(b.mr, 0, 8)) == ENOMEM);
    CHECK(ibv_modify_srq(init.srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT) == 0);
    for (int i = 0; i < 2; i++) {
        CHECK(!is_readable(b.context->async_fd, 0));
        CHECK(outcome(&a, request(IBV_WR_SEND, NULL, NULL)) == IBV_WC_SUCCESS && next_completion(b.cq).wr_id == i);
    }
    struct ibv_async_event event = next_event(b.context);
    CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == init.srq);
    CHECK(set_state(&b, IBV_QPS_ERR) == 0 && next_event(b.context).event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
    CHECK(ibv_destroy_srq(init.srq) == EBUSY && ibv_destroy_qp(b.qp) == 0);
    a = new_end(IBV_QPT_RC);
    add_qp(&b, init);
    connect_ends(&a, &b);
    CHECK(outcome(&a, request(IBV_WR_SEND, NULL, NULL)) == IBV_WC_SUCCESS && next_completion(b.cq).wr_id == 2);
}

CASE(a_datagram_can_be_answered_from_its_header) {
    struct end a = new_end(IBV_QPT_UD);
    struct end b = new_end(IBV_QPT_UD);
    connect_ends(&a, &b);
    fill(a.bytes, 100);
    CHECK(post_receive(&a, 1, entry(a.mr, 1000, GRH + 100)) == 0 && post_receive(&b, 2, entry(b.mr, 0, GRH + 100)) == 0);
    struct ibv_ah_attr address = address_of(&b);
    struct ibv_sge sge = entry(a.mr, 0, 100);
    struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, NULL);
    CHECK(wr.wr.ud.ah = ibv_create_ah(a.pd, &address));
    wr.wr.ud.remote_qpn = b.qp->qp_num;
    wr.wr.ud.remote_qkey = QKEY + 1;
    sge.length = 50;
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
    wr.wr.ud.remote_qkey = QKEY;
    sge.length = 100;
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
    struct ibv_wc wc = next_completion(b.cq);
    CHECK(wc.byte_len == GRH + 100 && wc.src_qp == a.qp->qp_num && wc.wc_flags & IBV_WC_GRH);
    sge = entry(b.mr, GRH, 100);
    CHECK(wr.wr.ud.ah = ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.bytes, 1));
    wr.wr.ud.remote_qpn = wc.src_qp;
    CHECK(outcome(&b, wr) == IBV_WC_SUCCESS && next_completion(a.cq).wr_id == 1);
    CHECK(!memcmp(a.bytes, a.bytes + 1000 + GRH, 100));
}

CASE(extended_calls_post_all_or_nothing) {
    struct end a = open_end();
    struct end b = new_end(IBV_QPT_RC);
    struct ibv_cq_ex *cq = ibv_create_cq_ex(a.context, &(struct ibv_cq_init_attr_ex){.cqe = 8, .wc_flags = IBV_WC_STANDARD_FLAGS});
    CHECK(cq);
    struct ibv_qp_init_attr_ex init = {
        .send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = a.cq, .cap = {DEPTH, DEPTH, 1, 1, INLINE}, .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = a.pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
    };
    CHECK((a.qp = ibv_create_qp_ex(a.context, &init)) && set_state(&a, IBV_QPS_INIT) == 0);
    connect_ends(&a, &b);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_start(qp);
    for (int i = 0; i <= DEPTH; i++) {
        ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes + 100);
        ibv_wr_set_inline_data(qp, "never", 6);
    }
    CHECK(ibv_wr_complete(qp) == ENOMEM);
    ibv_wr_start(qp);
    qp->wr_id = 1;
    ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes);
    ibv_wr_set_inline_data(qp, "there", 6);
    qp->wr_id = 2;
    ibv_wr_rdma_read(qp, b.mr->rkey, (uintptr_t)b.bytes);
    ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.bytes, 200);
    CHECK(ibv_wr_complete(qp) == 0);
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == ENOENT) {}
    CHECK(cq->wr_id == 1 && cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RDMA_WRITE);
    while (ibv_next_poll(cq) == ENOENT) {}
    CHECK(cq->wr_id == 2 && ibv_wc_read_byte_len(cq) == 200 && ibv_wc_read_qp_num(cq) == a.qp->qp_num);
    ibv_end_poll(cq);
    CHECK(!strcmp((char *)a.bytes, "there") && is_zero(a.bytes + 6, 194));
}

CASE(a_queue_pair_drains_and_is_used_again_after_a_reset) {
    struct end a = new_end(IBV_QPT_RC);
    struct end b = new_end(IBV_QPT_RC);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, NULL, NULL);
    CHECK(to_rtr(&a, &b) == 0 && to_rtr(&b, &a) == 0);
    to_rts(&a);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS && next_event(b.context).event_type == IBV_EVENT_COMM_EST);
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    CHECK(ibv_modify_qp(a.qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY) == 0);
    CHECK(next_event(a.context).event_type == IBV_EVENT_SQ_DRAINED && post(&a, wr) == 0);
    usleep(10000);
    CHECK(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}) == 0 && set_state(&a, IBV_QPS_RTS) == 0);
    CHECK(next_completion(a.cq).status == IBV_WC_SUCCESS);
    for (struct end **end = (struct end *[]){&a, &b, NULL}; *end; end++) {
        CHECK(post_receive(*end, 9, entry((*end)->mr, 0, 8)) == 0 && set_state(*end, IBV_QPS_ERR) == 0);
        CHECK(set_state(*end, IBV_QPS_RESET) == 0 && set_state(*end, IBV_QPS_INIT) == 0);
    }
    connect_ends(&a, &b);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
}
