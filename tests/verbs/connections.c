/* Connection management. */
#include "harness.h"

#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/wait.h>

static struct sockaddr *address(const char *ip, uint16_t port) {
    static struct sockaddr_in it = {.sin_family = AF_INET};
    it.sin_addr.s_addr = inet_addr(ip);
    it.sin_port = port;
    return (struct sockaddr *)&it;
}

/* The next event, which must be of this type. It is valid until the next call. */
static struct rdma_cm_event *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    static struct rdma_cm_event copy;
    static char data[256];
    struct rdma_cm_event *event;
    CHECK(is_readable(channel->fd, -1) && rdma_get_cm_event(channel, &event) == 0);
    if (event->event != type) fprintf(stderr, "%s, %d\n", rdma_event_str(event->event), event->status);
    CHECK(event->event == type);
    copy = *event;
    if (event->param.conn.private_data)
        copy.param.conn.private_data = memcpy(data, event->param.conn.private_data, event->param.conn.private_data_len);
    CHECK(rdma_ack_cm_event(event) == 0);
    return &copy;
}

static struct rdma_cm_id *new_id(void) {
    struct rdma_cm_id *id;
    CHECK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP) == 0);
    return id;
}

static void give_qp(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr init = {.cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};
    CHECK(rdma_create_qp(id, NULL, &init) == 0);
}

static struct rdma_cm_id *new_listener(void) {
    struct rdma_cm_id *id = new_id();
    CHECK(rdma_bind_addr(id, address("0.0.0.0", 0)) == 0 && rdma_listen(id, 0) == 0);
    return id;
}

static struct rdma_cm_id *ask_at(const char *ip, uint16_t port) {
    struct rdma_cm_id *id = new_id();
    struct rdma_conn_param param = {"hello", 6, .responder_resources = 2, .initiator_depth = 3, .retry_count = 7};
    CHECK(rdma_resolve_addr(id, NULL, address(ip, port), 1000) == 0);
    expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(rdma_resolve_route(id, 1000) == 0);
    expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    give_qp(id);
    CHECK(rdma_connect(id, &param) == 0);
    return id;
}

static struct rdma_cm_id *ask(uint16_t port) {
    return ask_at("127.0.0.1", port);
}

/* Debian gives the host's name this address. */
CASE(a_listener_is_reached_at_any_address_of_its_host) {
    struct rdma_cm_id *listener = new_listener();
    struct rdma_cm_id *client = ask_at("127.0.1.1", rdma_get_src_port(listener));
    struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
    struct ibv_wc wc;
    give_qp(server);
    CHECK(rdma_accept(server, NULL) == 0);
    expect(client->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect(listener->channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(rdma_post_writev(client, NULL, NULL, 0, IBV_SEND_SIGNALED, 0, 0) == 0);
    CHECK(rdma_get_send_comp(client, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static struct rdma_cm_id *new_id_with(int option) {
    struct rdma_cm_id *id = new_id();
    CHECK(rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, sizeof(int)) == 0);
    return id;
}

CASE(options_let_ids_share_a_port) {
    struct rdma_cm_id *listener = new_listener();
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = rdma_get_src_port(listener)};
    CHECK(rdma_bind_addr(new_id(), (struct sockaddr *)&six) == -1 && errno == EADDRINUSE);
    struct rdma_cm_id *other = new_id_with(RDMA_OPTION_ID_AFONLY);
    CHECK(rdma_bind_addr(other, (struct sockaddr *)&six) == 0 && rdma_listen(other, 0) == 0);
    ask(six.sin6_port);
    expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);

    struct rdma_cm_id *first = new_id_with(RDMA_OPTION_ID_REUSEADDR);
    struct rdma_cm_id *second = new_id_with(RDMA_OPTION_ID_REUSEADDR);
    CHECK(rdma_bind_addr(first, address("0.0.0.0", 7)) == 0 && rdma_bind_addr(second, address("0.0.0.0", 7)) == 0);
    CHECK(rdma_listen(first, 0) == 0 && rdma_listen(second, 0) == -1 && errno == EADDRINUSE);
}

CASE(a_connection_carries_its_parameters_both_ways) {
    struct rdma_cm_id *listener = new_listener();
    struct rdma_cm_id *client = ask(rdma_get_src_port(listener));
    struct rdma_cm_event *event = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *server = event->id;
    struct rdma_conn_param param = event->param.conn;
    CHECK(event->listen_id == listener && !strcmp(param.private_data, "hello") && param.private_data_len == 56);
    CHECK(param.responder_resources == 3 && param.initiator_depth == 2 && param.qp_num == client->qp->qp_num);
    CHECK(rdma_get_dst_port(server) == rdma_get_src_port(client));
    give_qp(server);
    struct rdma_event_channel *moved = rdma_create_event_channel();
    param.private_data = "welcome";
    param.private_data_len = 8;
    CHECK(rdma_migrate_id(server, moved) == 0 && rdma_accept(server, &param) == 0);
    CHECK(!strcmp(expect(client->channel, RDMA_CM_EVENT_ESTABLISHED)->param.conn.private_data, "welcome"));
    expect(moved, RDMA_CM_EVENT_ESTABLISHED);

    char there[] = "read me";
    char here[8];
    struct ibv_wc wc;
    struct ibv_mr *far = rdma_reg_read(server, there, 8);
    struct ibv_mr *near = rdma_reg_msgs(client, here, 8);
    CHECK(rdma_post_read(client, NULL, here, 8, near, IBV_SEND_SIGNALED, (uintptr_t)there, far->rkey) == 0);
    CHECK(rdma_get_send_comp(client, &wc) == 1 && wc.status == IBV_WC_SUCCESS && !strcmp(here, there));
    CHECK(rdma_post_recv(client, NULL, here, 8, near) == 0 && rdma_disconnect(client) == 0);
    CHECK(rdma_get_recv_comp(client, &wc) == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
    expect(moved, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(rdma_disconnect(server) == 0 && expect(client->channel, RDMA_CM_EVENT_DISCONNECTED)->status == 0);
    rdma_destroy_qp(client);
    CHECK(rdma_destroy_id(client) == 0 && rdma_destroy_id(listener) == 0);
}

CASE(connections_that_are_refused) {
    struct rdma_cm_id *listener = new_listener();
    uint16_t port = rdma_get_src_port(listener);
    struct rdma_cm_id *client = ask(port);
    CHECK(rdma_reject(expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id, "busy", 5) == 0);
    struct rdma_cm_event *event = expect(client->channel, RDMA_CM_EVENT_REJECTED);
    CHECK(event->status == 28 && !strcmp(event->param.conn.private_data, "busy"));

    struct rdma_cm_id *other = new_id();
    CHECK(rdma_bind_addr(other, address("127.0.0.1", port)) == -1 && errno == EADDRINUSE);
    CHECK(rdma_bind_addr(other, address("192.0.2.99", 0)) == -1 && errno == EADDRNOTAVAIL);
    client = ask(port);
    CHECK(is_readable(listener->channel->fd, -1) && rdma_destroy_id(listener) == 0);
    CHECK(expect(client->channel, RDMA_CM_EVENT_REJECTED)->status == 28);
    CHECK(expect(ask(port)->channel, RDMA_CM_EVENT_REJECTED)->status == 8);
    CHECK(rdma_bind_addr(other, address("127.0.0.1", port)) == 0);
    CHECK(expect(ask(port)->channel, RDMA_CM_EVENT_REJECTED)->status == 8);

    /* The test's network has no route to it. */
    other = new_id();
    CHECK(rdma_resolve_addr(other, NULL, address("192.0.2.99", port), 1000) == 0);
    CHECK(expect(other->channel, RDMA_CM_EVENT_ADDR_ERROR)->status == -ENETUNREACH);
    CHECK(rdma_create_id(NULL, &other, NULL, RDMA_PS_UDP) == -1 && errno == EOPNOTSUPP);
}

CASE(a_peer_that_exits_or_is_killed_is_disconnected) {
    for (int is_killed = 0; is_killed < 2; is_killed++) {
        struct rdma_cm_id *listener = new_listener();
        uint16_t port = rdma_get_src_port(listener);
        if (fork() == 0) {
            expect(ask(port)->channel, RDMA_CM_EVENT_ESTABLISHED);
            if (is_killed) raise(SIGKILL);
            exit(0);
        }
        struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
        give_qp(server);
        CHECK(rdma_accept(server, NULL) == 0);
        expect(listener->channel, RDMA_CM_EVENT_ESTABLISHED);
        expect(listener->channel, RDMA_CM_EVENT_DISCONNECTED);
        int status;
        CHECK(wait(&status) > 0 && status == (is_killed ? SIGKILL : 0));
    }
}
