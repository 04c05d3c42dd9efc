// Rank 2 of three is killed. The others are told, and go on.

#include <signal.h>

#include "job.h"

static void expect_rank_2(void) {
    EXPECT(tl_error_rank() == 2);
}

static void killed_under_a_stream_of_sends(void) {
    enum { COUNT = 1 << 20 };
    int *values = counting(COUNT, 0);
    tl_group *all;
    OK(tl_group_new(world, "all", NULL, 0, &all));
    if (rank == 2) {
        OK(tl_recv(world, 0, "large", INTS(values, COUNT)));
        recv_int(1, "small");
        tl_pending *pending;
        OK(tl_start_recv(world, 0, "large", INTS(values, COUNT), &pending));
        raise(SIGKILL);
    }

    // Both write to the connection as it breaks, which is what raises SIGPIPE.
    tl_status status = TL_OK;
    for (int sent = 0; status == TL_OK; sent++) {
        tl_pending *pending;
        status = tl_start_send(world, 2, rank ? "small" : "large", rank ? INT(values) : INTS(values, COUNT), &pending);
        status = status == TL_OK ? tl_wait(&pending, NULL) : status;
        if (sent > 1000) {
            usleep(1000);
        }
    }
    EXPECT(status == TL_UNAVAILABLE && strstr(tl_error_message(), "rank 2"));
    expect_rank_2();
    bool found;
    FAILS(tl_recv(world, 2, "x", INT(values)), TL_UNAVAILABLE, "rank 2");
    expect_rank_2();
    FAILS(tl_probe(world, 2, "x", &found, NULL), TL_UNAVAILABLE, "rank 2");
    expect_rank_2();
    FAILS(tl_group_barrier(all), TL_UNAVAILABLE, "rank 2");
    expect_rank_2();
    OK(tl_group_free(all));
    free(values);

    send_int(1 - rank, "alive", rank);
    EXPECT(recv_int(1 - rank, "alive") == 1 - rank);
    // Whether that reports sends that were lost depends on how many had left.
    status = tl_close(world);
    EXPECT(status == TL_OK || status == TL_UNAVAILABLE);
}

static void any_source_fails_only_with_no_sender_left(void) {
    if (rank == 2) {
        recv_int(0, "die");
        raise(SIGKILL);
    }
    if (rank == 1) {
        send_int(0, "x", recv_int(0, "send"));
        OK(tl_close(world));
        return;
    }
    const tl_sources strict = {.fail_on_loss = true};
    int value = 0;
    tl_pending *pendings[2];
    tl_envelope envelope;
    size_t index;
    bool found;
    OK(tl_start_recv_any(world, NULL, "x", INT(&value), &pendings[0]));
    OK(tl_start_recv_any_tensor(world, &strict, "y", &pendings[1]));
    send_int(2, "die", 0);
    OK(tl_wait_any(2, pendings, &index));
    EXPECT(index == 1);
    FAILS(tl_wait(&pendings[1], &envelope), TL_UNAVAILABLE, "rank 2");
    expect_rank_2();
    FAILS(tl_probe_any(world, &strict, "y", &found, NULL), TL_UNAVAILABLE, "rank 2");
    const tl_sources only_2 = {.ranks = (int[]){2}, .count = 1};
    FAILS(tl_wait_probe_any(world, &only_2, "y", NULL), TL_UNAVAILABLE, "rank 2");
    OK(tl_probe_any(world, NULL, "y", &found, NULL));
    EXPECT(!found);

    int ranks[3];
    size_t count;
    do {
        OK(tl_alive(world, ranks, LENGTH(ranks), &count));
    } while (count == 3);
    EXPECT(count == 2);
    EXPECT_INTS(ranks, 0, 1);

    send_int(1, "send", 6);
    OK(tl_wait(&pendings[0], &envelope));
    EXPECT(envelope.source == 1 && value == 6);
    FAILS(tl_recv_any(world, NULL, "x", INT(&value), NULL), TL_UNAVAILABLE, "'x'");
    OK(tl_close(world));
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(killed_under_a_stream_of_sends),
    SCENARIO(any_source_fails_only_with_no_sender_left),
};

int main(int argc, char **argv) {
    // A Rust program ignores this signal. A C program dies of it, and the library must leave that as it is.
    signal(SIGPIPE, SIG_DFL);
    join(3);
    RUN_SCENARIO(SCENARIOS, argc, argv);
    EXPECT(signal(SIGPIPE, SIG_DFL) == SIG_DFL);
}
