// The ways in which two ranks can end. What rank 1 has sent must reach rank 0, which asks for it only once rank 1 is
// on its way out.

#include <pthread.h>
#include <sys/wait.h>

#include "job.h"

enum { COUNT = 100000 };

static void deliver_while_leaving(void) {
    int *values = counting(COUNT, rank);
    if (rank == 1) {
        OK(tl_send(world, 0, "x", INTS(values, COUNT)));
    } else {
        FAILS(tl_recv(world, 1, "never", INT(values)), TL_UNAVAILABLE, "rank 1");
        OK(tl_recv(world, 1, "x", INTS(values, COUNT)));
        EXPECT(counts_from(values, COUNT, 1));
    }
    free(values);
}

static void exit_without_closing(void) {
    join(2);
    deliver_while_leaving();
}

static void free_without_closing(void) {
    join(2);
    deliver_while_leaving();
    OK(tl_world_free(world));
}

static void close_world(void) {
    OK(tl_close(world));
    REFUSED(tl_barrier(world), "world has been freed");
}

// This handler runs after the library's own.
static void close_in_a_handler_set_before_joining(void) {
    EXPECT(atexit(close_world) == 0);
    exit_without_closing();
}

static void close_in_a_handler_set_after_joining(void) {
    exit_without_closing();
    EXPECT(atexit(close_world) == 0);
}

static void *wait_for_the_close(void *handle) {
    int value = 0;
    send_int(rank, "waiting", 0);
    FAILS(tl_recv(handle, rank, "never", INT(&value)), TL_FAILED_PRECONDITION, "closed");
    return NULL;
}

static void *wait_on_the_handle_that_closes(void *unused) {
    int value = 0;
    send_int(rank, "waiting", 0);
    tl_status status = tl_recv(world, rank, "never", INT(&value));
    // It may come after the handle has been freed.
    EXPECT(status == TL_FAILED_PRECONDITION || (status == TL_INVALID_ARGUMENT && strstr(tl_error_message(), "freed")));
    return unused;
}

static void close_while_other_threads_wait(void) {
    join(2);
    tl_world *handle;
    OK(tl_with_timeout(world, 1e9, &handle));
    pthread_t threads[2];
    EXPECT(pthread_create(&threads[0], NULL, wait_for_the_close, handle) == 0);
    EXPECT(pthread_create(&threads[1], NULL, wait_on_the_handle_that_closes, NULL) == 0);
    recv_int(rank, "waiting");
    recv_int(rank, "waiting");
    leave();
    EXPECT(pthread_join(threads[0], NULL) == 0 && pthread_join(threads[1], NULL) == 0);
    OK(tl_world_free(handle));
}

static void *close_on_this_thread(void *unused) {
    close_world();
    return unused;
}

static void close_on_another_thread(void) {
    exit_without_closing();
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, close_on_this_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void *wait_for_ever(void *unused) {
    int value = 0;
    send_int(rank, "waiting", 0);
    FAILS(tl_recv(world, rank, "never", INT(&value)), TL_FAILED_PRECONDITION, "closed");
    return unused;
}

static void exit_while_another_thread_waits(void) {
    join(2);
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, wait_for_ever, NULL) == 0 && pthread_detach(thread) == 0);
    recv_int(rank, "waiting");
    deliver_while_leaving();
}

static void note_status(tl_status status, const tl_envelope *envelope, void *context) {
    EXPECT(envelope->tensor == NULL);
    *(tl_status *)context = status;
}

static void handles_outlive_the_close(void) {
    join(2);
    tl_world *handle = impatient();
    tl_tensor *tensor;
    tl_group *all;
    tl_pending *pending;
    tl_status told = TL_OK;
    int value = 0;
    OK(tl_zeros(world, TL_INT32, 1, (int64_t[]){COUNT}, &tensor));
    OK(tl_group_new(world, "all", NULL, 0, &all));
    OK(tl_start_recv_tensor(world, rank, "never", &pending));
    OK(tl_on_completion(&pending, note_status, &told));
    OK(tl_start_recv(world, rank, "never", INT(&value), &pending));
    leave();

    EXPECT(told == TL_FAILED_PRECONDITION);
    FAILS(tl_wait(&pending, NULL), TL_FAILED_PRECONDITION, "closed");
    FAILS(tl_send(handle, 0, "x", INT(&rank)), TL_FAILED_PRECONDITION, "closed");
    FAILS(tl_group_barrier(all), TL_FAILED_PRECONDITION, "closed");
    OK(tl_group_free(all));
    OK(tl_world_free(handle));
    int *elements = tl_tensor_data(tensor);
    EXPECT(elements[COUNT - 1]++ == 0);
    OK(tl_tensor_free(tensor));
}

static void close_reports_what_was_not_delivered(void) {
    join(2);
    int *values = counting(COUNT, 0);
    if (rank == 1) {
        OK(tl_send(world, 0, "x", INTS(values, COUNT)));
        FAILS(tl_close(world), TL_UNAVAILABLE, "rank 0");
        REFUSED(tl_barrier(world), "world has been freed");
    } else {
        FAILS(tl_recv(world, 1, "never", INT(values)), TL_UNAVAILABLE, "rank 1");
        OK(tl_close(world));
    }
    free(values);
}

static void a_forked_child_is_refused(void) {
    join(2);
    pid_t child = fork();
    if (child == 0) {
        FAILS(tl_send(world, 0, "x", INT(&rank)), TL_FAILED_PRECONDITION, "fork");
        FAILS(tl_close(world), TL_FAILED_PRECONDITION, "fork");
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    deliver_while_leaving();
    OK(tl_close(world));
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(exit_without_closing),
    SCENARIO(free_without_closing),
    SCENARIO(close_in_a_handler_set_before_joining),
    SCENARIO(close_in_a_handler_set_after_joining),
    SCENARIO(close_while_other_threads_wait),
    SCENARIO(close_on_another_thread),
    SCENARIO(exit_while_another_thread_waits),
    SCENARIO(handles_outlive_the_close),
    SCENARIO(close_reports_what_was_not_delivered),
    SCENARIO(a_forked_child_is_refused),
};

int main(int argc, char **argv) {
    RUN_SCENARIO(SCENARIOS, argc, argv);
}
