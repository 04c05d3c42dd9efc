/* Devices that misbehave. Each case is run with the flags that bring its fault about. */
#include "harness.h"

static enum ibv_port_state port_state(struct end *end, int port) {
    struct ibv_port_attr attr;
    CHECK(ibv_query_port(end->context, port, &attr) == 0);
    return attr.state;
}

static void await_port_event(struct end *end, enum ibv_event_type type, int port) {
    struct ibv_async_event event = next_event(end->context);
    CHECK(event.event_type == type && event.element.port_num == port);
}

CASE(every_operation_is_exact_on_a_bad_network) {
    struct end a, b;
    new_pair(&a, &b);
    struct ibv_sge result = entry(a.mr, SIZE - 8, 8);
    for (uint64_t round = 0; round < 100; round++) {
        size_t length = 1 + round * 157;
        struct ibv_sge from = entry(a.mr, 0, length);
        struct ibv_sge back = entry(a.mr, SIZE / 2, length);
        for (size_t i = 0; i < length; i++) a.bytes[i] = i * round + 1;
        CHECK(post_receive(&b, round, entry(b.mr, SIZE / 2, length)) == 0);
        struct ibv_send_wr chain[] = {
            request(IBV_WR_RDMA_WRITE, &from, b.mr), request(IBV_WR_RDMA_READ, &back, b.mr),
            request(IBV_WR_ATOMIC_FETCH_AND_ADD, &result, b.mr), request(IBV_WR_SEND, &from, NULL),
        };
        chain[0].wr.rdma.remote_addr += 8;
        chain[1].wr.rdma.remote_addr += 8;
        for (int i = 0; i < 3; i++) chain[i].next = &chain[i + 1];
        CHECK(post(&a, chain[0]) == 0);
        for (int i = 0; i < 4; i++) CHECK(next_completion(a.cq).status == IBV_WC_SUCCESS);
        CHECK(next_completion(b.cq).wr_id == round && *(uint64_t *)result.addr == round);
        CHECK(!memcmp(a.bytes, a.bytes + SIZE / 2, length) && !memcmp(a.bytes, b.bytes + SIZE / 2, length));
    }
    CHECK(counter("retransmits") && counter("duplicates") && counter("out_of_order") && counter("refused"));
}

/* Prints which of 64 datagrams and of 64 transitions to RTR got through. */
CASE(random_faults) {
    struct end a = new_end(IBV_QPT_UD);
    struct end b = open_end();
    struct ibv_qp_init_attr init = usual_init(&b, IBV_QPT_UD);
    init.cap.max_recv_wr = 65;
    add_qp(&b, init);
    connect_ends(&a, &b);
    CHECK(ibv_resize_cq(b.cq, 65) == 0);
    for (int i = 0; i < 65; i++) CHECK(post_receive(&b, 0, entry(b.mr, 0, GRH)) == 0);
    struct ibv_ah_attr address = address_of(&b);
    struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, NULL, NULL);
    wr.wr.ud.ah = ibv_create_ah(a.pd, &address);
    wr.wr.ud.remote_qpn = b.qp->qp_num;
    wr.wr.ud.remote_qkey = QKEY;
    for (struct ibv_wc wc = {0}; wc.imm_data < 64; wr.imm_data++) {
        CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
        while (wc.imm_data < 64 && ibv_poll_cq(b.cq, 1, &wc) == 1) printf("%u ", wc.imm_data);
    }
    for (int i = 0; i < 64; i++) {
        add_qp(&a, usual_init(&a, IBV_QPT_RC));
        putchar(to_rtr(&a, &a) ? '-' : '+');
    }
}

CASE(the_second_port_goes_down_and_comes_back) {
    struct end a, b;
    struct end far = open_end();
    struct end near = new_end(IBV_QPT_RC);
    new_pair(&a, &b);
    far.attr.port_num = 2;
    add_qp(&far, usual_init(&far, IBV_QPT_RC));
    connect_ends(&near, &far);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, NULL, NULL);
    CHECK(outcome(&near, wr) == IBV_WC_SUCCESS);
    await_port_event(&far, IBV_EVENT_PORT_ERR, 2);
    CHECK(port_state(&far, 1) == IBV_PORT_ACTIVE && port_state(&far, 2) == IBV_PORT_DOWN);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS && outcome(&near, wr) == IBV_WC_SUCCESS);
    /* It could complete only once the port was back. */
    CHECK(is_readable(far.context->async_fd, 0) && port_state(&far, 2) == IBV_PORT_ACTIVE);
    await_port_event(&far, IBV_EVENT_PORT_ACTIVE, 2);
}

CASE(the_gid_changes) {
    struct end a, b;
    new_pair(&a, &b);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, NULL, NULL);
    struct end old = new_end(IBV_QPT_RC);
    old.attr.timeout = 14;
    old.attr.retry_cnt = 1;
    CHECK(to_rtr(&old, &old) == 0);
    to_rts(&old);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
    await_port_event(&a, IBV_EVENT_GID_CHANGE, 1);
    CHECK(memcmp(address_of(&b).grh.dgid.raw, a.attr.ah_attr.grh.dgid.raw, 16));
    CHECK(outcome(&old, wr) == IBV_WC_RETRY_EXC_ERR);
    new_pair(&a, &b);
    CHECK(outcome(&a, wr) == IBV_WC_SUCCESS);
}

CASE(two_transitions_to_rtr_fail_slowly) {
    struct end a = new_end(IBV_QPT_RC);
    double start = now();
    for (int i = 0; i < 2; i++) CHECK(to_rtr(&a, &a) == ETIMEDOUT && state_of(&a) == IBV_QPS_INIT);
    CHECK(to_rtr(&a, &a) == 0 && now() - start >= 0.15);
    to_rts(&a);
    CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, NULL, NULL)) == IBV_WC_SUCCESS);
}

CASE(small_limits_and_no_shared_receive_queue) {
    struct end a = new_end(IBV_QPT_RC);
    struct ibv_device_attr device;
    CHECK(ibv_query_device(a.context, &device) == 0);
    CHECK(device.max_srq == 0 && device.max_srq_wr == 0 && device.max_qp == 2 && device.max_cqe == 16);
    CHECK(!ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {1, 1}}) && errno == EOPNOTSUPP);
    CHECK(!ibv_create_cq(a.context, 17, NULL, NULL, 0) && errno == EINVAL);
    struct ibv_qp_init_attr init = usual_init(&a, IBV_QPT_RC);
    struct ibv_qp *second = ibv_create_qp(a.pd, &init);
    CHECK(second && !ibv_create_qp(a.pd, &init) && errno == ENOMEM);
    CHECK(ibv_destroy_qp(second) == 0 && ibv_create_qp(a.pd, &init) && to_rtr(&a, &a) == 0);
    to_rts(&a);
    struct ibv_sge sge = entry(a.mr, 0, 1025);
    CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, &sge, a.mr)) == IBV_WC_LOC_LEN_ERR);
}
