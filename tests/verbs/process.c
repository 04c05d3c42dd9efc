/* The device as a guest in a process. */
#include "harness.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

static struct rusage usage(void) {
    struct rusage used;
    CHECK(getrusage(RUSAGE_SELF, &used) == 0);
    return used;
}

CASE(the_libraries_can_be_opened_by_name) {
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    void *cm = dlopen("librdmacm.so", RTLD_NOW);
    CHECK(verbs && cm && dlsym(cm, "rdma_create_id"));
    struct ibv_device **(*list)(int *) = dlvsym(verbs, "ibv_get_device_list", "IBVERBS_1.1");
    CHECK(list && list == dlsym(verbs, "ibv_get_device_list") && !strcmp(list(NULL)[0]->name, "softroce0"));
    CHECK(dlopen("libm.so.6", RTLD_NOW) && !dlopen("libnothing.so", RTLD_NOW) && strstr(dlerror(), "libnothing"));
    CHECK(!dlvsym(RTLD_DEFAULT, "malloc", "NO_SUCH_VERSION") && dlopen(NULL, RTLD_NOW));
    /* This one is found only through the program's own search path, which is its folder. */
    CHECK(dlopen("libbeside.so", RTLD_NOW));
}

CASE(a_forked_child_has_a_device_of_its_own) {
    struct end a, b;
    int status;
    new_pair(&a, &b);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, NULL, NULL);
    if (fork() == 0) {
        CHECK(post(&a, wr) == EIO && ibv_destroy_qp(a.qp) == 0 && ibv_close_device(b.context) == 0);
        new_pair(&a, &b);
        exit(outcome(&a, wr));
    }
    CHECK(wait(&status) > 0 && status == 0 && outcome(&a, wr) == IBV_WC_SUCCESS);
}

CASE(forked_children_do_not_repeat_each_others_numbers) {
    uint32_t numbers[3];
    int pipe_ends[2];
    new_end(IBV_QPT_RC);
    CHECK(pipe(pipe_ends) == 0);
    for (int i = 0; i < 3; i++) {
        if (fork() == 0) _exit(write(pipe_ends[1], &new_end(IBV_QPT_RC).qp->qp_num, 4) != 4);
        CHECK(read(pipe_ends[0], &numbers[i], 4) == 4 && wait(NULL) > 0);
    }
    CHECK(numbers[0] != numbers[1] || numbers[1] != numbers[2]);
}

CASE(signals_are_left_to_the_program) {
    sigset_t set;
    int taken;
    new_end(IBV_QPT_RC);
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    CHECK(sigprocmask(SIG_BLOCK, &set, NULL) == 0 && kill(getpid(), SIGTERM) == 0);
    usleep(10000);
    CHECK(sigwait(&set, &taken) == 0 && taken == SIGTERM);
}

CASE(the_device_does_not_keep_a_process_alive) {
    int status;
    if (fork() == 0) {
        new_end(IBV_QPT_RC);
        pthread_exit(NULL);
    }
    CHECK(wait(&status) > 0 && status == 0);
}

static struct end interrupted;
static volatile sig_atomic_t is_refused;

static void query(int signal) {
    is_refused |= ibv_query_port(interrupted.context, 1, &(struct ibv_port_attr){0}) == EDEADLK;
}

CASE(a_call_from_a_signal_handler_is_refused_and_does_not_hang) {
    interrupted = new_end(IBV_QPT_RC);
    signal(SIGPROF, query);
    CHECK(setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL) == 0);
    while (!is_refused) CHECK(ibv_poll_cq(interrupted.cq, 1, &(struct ibv_wc){0}) == 0);
}

static void *poll_then_wait(void *argument) {
    struct end *end = argument;
    struct ibv_cq *cq;
    void *context;
    for (int i = 0; i < 1000; i++) ibv_poll_cq(end->cq, 1, &(struct ibv_wc){0});
    ibv_get_cq_event(end->channel, &cq, &context);
    return NULL;
}

CASE(a_thread_is_cancelled_only_where_it_waits) {
    struct end a, b;
    pthread_t thread;
    void *result;
    new_pair(&a, &b);
    for (int i = 0; i < 20; i++) {
        CHECK(pthread_create(&thread, NULL, poll_then_wait, &a) == 0);
        usleep(200 * i);
        CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
    }
    CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, NULL, NULL)) == IBV_WC_SUCCESS);
}

CASE(memory_does_not_grow_with_a_message) {
    enum { LARGE = 128 << 20 };
    struct end a, b;
    new_pair(&a, &b);
    struct ibv_mr *near = ibv_reg_mr(a.pd, malloc(LARGE), LARGE, LOCAL);
    struct ibv_mr *far = ibv_reg_mr(b.pd, malloc(LARGE), LARGE, LOCAL | REMOTE);
    CHECK(near && far && post_receive(&b, 0, entry(far, 0, LARGE)) == 0);
    struct ibv_sge sge = entry(near, 0, LARGE);
    long before = usage().ru_maxrss;
    for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_READ; opcode += 2) {
        memset(near->addr, opcode + 1, LARGE);
        CHECK(outcome(&a, request(opcode, &sge, far)) == IBV_WC_SUCCESS && !memcmp(near->addr, far->addr, LARGE));
    }
    CHECK(usage().ru_maxrss - before < 4096);
}

CASE(an_idle_device_sleeps) {
    struct end a, b;
    new_pair(&a, &b);
    CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, NULL, NULL)) == IBV_WC_SUCCESS && ibv_req_notify_cq(a.cq, 0) == 0);
    usleep(100000);
    struct rusage before = usage();
    double start = now();
    usleep(500000);
    CHECK(usage().ru_nvcsw + usage().ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw < 100 * (now() - start));
}

CASE(malformed_packets_are_dropped_and_counted) {
    struct end a, b;
    new_pair(&a, &b);
    int stranger = socket(AF_INET, SOCK_DGRAM, 0);
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(4791)};
    memcpy(&to.sin_addr, address_of(&b).grh.dgid.raw + 12, 4);
    const size_t lengths[] = {0, 1, 11, 16, 32, 4132, 60000};
    for (int i = 0; i < 7; i++) {
        memset(a.bytes, 0x0a, SIZE);
        /* The longer ones name a queue pair that exists. */
        *(uint32_t *)(a.bytes + 4) = htonl(b.qp->qp_num);
        CHECK(sendto(stranger, a.bytes, lengths[i], 0, (struct sockaddr *)&to, sizeof to) == lengths[i]);
    }
    while (counter("refused") < 7) usleep(1000);
    CHECK(outcome(&a, request(IBV_WR_RDMA_WRITE, NULL, NULL)) == IBV_WC_SUCCESS && is_zero(b.bytes, SIZE));
}
