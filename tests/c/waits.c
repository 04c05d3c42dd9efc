// Pending calls, timeouts, cancellation and callbacks, between two ranks. Rank 0 waits.

#include <pthread.h>
#include <semaphore.h>

#include "job.h"

// Rank 1 sends each value that rank 0 asks for, under the name "a" if it is odd and "b" if it is even.
static void serve(void) {
    for (int value = recv_int(0, "ask"); value != 0; value = recv_int(0, "ask")) {
        send_int(0, value % 2 ? "a" : "b", value);
    }
}

static void ask_for(int value) {
    send_int(1, "ask", value);
}

static void wait_for_one(void) {
    tl_pending *pending;
    tl_envelope envelope;
    bool ready = true;
    OK(tl_start_recv_tensor(world, 1, "a", &pending));
    OK(tl_is_ready(pending, &ready));
    EXPECT(!ready);
    ask_for(3);
    while (!ready) {
        OK(tl_is_ready(pending, &ready));
    }
    OK(tl_wait(&pending, &envelope));
    EXPECT(pending == NULL && envelope.source == 1 && envelope.ndim == 0 && envelope.count == 1);
    EXPECT_INTS(tl_tensor_data(envelope.tensor), 3);
    OK(tl_tensor_free(envelope.tensor));
}

static void wait_for_any(void) {
    int values[2] = {0};
    tl_pending *pendings[3] = {NULL};
    size_t index = 9;
    OK(tl_start_recv(world, 1, "a", INT(&values[0]), &pendings[1]));
    OK(tl_start_recv(world, 1, "b", INT(&values[1]), &pendings[2]));
    FAILS(tl_wait_any_timeout(3, pendings, 0, &index), TL_DEADLINE_EXCEEDED, "");
    FAILS(tl_wait_any_timeout(3, pendings, 0.01, &index), TL_DEADLINE_EXCEEDED, "");
    ask_for(2);
    OK(tl_wait_any(3, pendings, &index));
    EXPECT(index == 2);
    ask_for(1);
    OK(tl_wait_any(2, pendings, &index));
    EXPECT(index == 1);
    // Both have ended, and the last in the list did so first.
    OK(tl_wait_any_timeout(3, pendings, 0, &index));
    EXPECT(index == 2);
    OK(tl_wait(&pendings[2], NULL));
    OK(tl_wait(&pendings[1], NULL));
    EXPECT_INTS(values, 1, 2);
}

static void wait_for_all(void) {
    int value = 0;
    tl_pending *pendings[4] = {NULL};
    tl_envelope envelopes[4];
    OK(tl_wait_all(0, NULL, NULL));
    OK(tl_wait_all(4, pendings, NULL));
    OK(tl_start_recv(world, 1, "a", INT(&value), &pendings[0]));
    OK(tl_start_recv_tensor(world, 1, "b", &pendings[2]));
    OK(tl_start_send(world, 1, "ask", INT((int[]){2}), &pendings[3]));
    ask_for(1);
    OK(tl_wait_all(4, pendings, envelopes));
    EXPECT(!pendings[0] && !pendings[2] && !pendings[3] && value == 1);
    EXPECT(envelopes[0].source == 1 && !envelopes[0].tensor && envelopes[1].source == -1 && envelopes[3].source == -1);
    EXPECT_INTS(tl_tensor_data(envelopes[2].tensor), 2);
    OK(tl_tensor_free(envelopes[2].tensor));
}

static void wait_for_all_ends_at_a_failure(void) {
    int values[3] = {0};
    tl_pending *pendings[2];
    OK(tl_start_recv(world, 1, "a", INT(values), &pendings[0]));
    OK(tl_start_recv(world, 1, "b", INTS(values + 1, 2), &pendings[1]));
    ask_for(2);
    REFUSED(tl_wait_all(2, pendings, NULL), "pendings[1]");
    EXPECT(pendings[0] && !pendings[1]);
    ask_for(1);
    OK(tl_wait_all(2, pendings, NULL));
    EXPECT(values[0] == 1 && recv_int(1, "b") == 2);
}

static void one_call_twice_in_a_list(void) {
    int value = 0;
    tl_pending *pendings[2];
    OK(tl_start_recv(world, 1, "a", INT(&value), &pendings[0]));
    pendings[1] = pendings[0];
    ask_for(1);
    REFUSED(tl_wait_all(2, pendings, NULL), "pendings[1]");
}

static void a_receive_that_is_given_up_consumes_nothing(void) {
    // On the heap, so that AddressSanitizer sees a late copy into it.
    int *value = counting(1, 0);
    tl_pending *pending;
    size_t index;
    tl_world *hurried = impatient();
    FAILS(tl_recv(hurried, 1, "a", INT(value)), TL_DEADLINE_EXCEEDED, "'a'");
    FAILS(tl_recv_any(hurried, NULL, "a", INT(value), NULL), TL_DEADLINE_EXCEEDED, "'a'");
    OK(tl_start_recv(hurried, 1, "a", INT(value), &pending));
    OK(tl_world_free(hurried));
    FAILS(tl_wait_any(1, &pending, &index), TL_DEADLINE_EXCEEDED, "");
    FAILS(tl_wait_all(1, &pending, NULL), TL_DEADLINE_EXCEEDED, "");
    FAILS(tl_wait(&pending, NULL), TL_DEADLINE_EXCEEDED, "'a'");
    EXPECT(pending == NULL);

    OK(tl_start_recv(world, 1, "a", INT(value), &pending));
    ask_for(1);
    OK(tl_wait_any(1, &pending, &index));
    OK(tl_pending_free(pending));
    OK(tl_start_recv_any(world, NULL, "b", INT(value), &pending));
    OK(tl_pending_free(pending));
    free(value);
    ask_for(2);
    EXPECT(recv_int(1, "a") == 1 && recv_int(1, "b") == 2);
}

static void a_send_that_is_freed_goes_on(void) {
    int *values = counting(50000, 4);
    tl_pending *pending;
    OK(tl_start_send(world, 0, "x", INTS(values, 50000), &pending));
    OK(tl_pending_free(pending));
    free(values);
    tl_tensor *tensor;
    OK(tl_recv_tensor(world, 0, "x", &tensor));
    EXPECT(counts_from(tl_tensor_data(tensor), 50000, 4));
    OK(tl_tensor_free(tensor));
}

static void *trigger(void *cancel) {
    OK(tl_cancel_trigger(cancel));
    return NULL;
}

static void cancel_from_another_thread(void) {
    tl_cancel *cancel;
    tl_world *handle;
    pthread_t thread;
    int value = 0;
    OK(tl_cancel_new(&cancel));
    OK(tl_with_cancel(world, cancel, &handle));
    EXPECT(pthread_create(&thread, NULL, trigger, cancel) == 0);
    FAILS(tl_recv(handle, 1, "a", INT(&value)), TL_CANCELLED, "");
    EXPECT(pthread_join(thread, NULL) == 0);
    OK(tl_cancel_free(cancel));
    FAILS(tl_wait_probe_any(handle, NULL, "a", NULL), TL_CANCELLED, "");
    OK(tl_world_free(handle));
    ask_for(1);
    EXPECT(recv_int(1, "a") == 1);
}

struct outcome {
    sem_t is_known;
    tl_status status;
    tl_envelope envelope;
    char message[200];
};

static void note(tl_status status, const tl_envelope *envelope, void *context) {
    struct outcome *outcome = context;
    outcome->status = status;
    outcome->envelope = *envelope;
    snprintf(outcome->message, sizeof outcome->message, "%s", tl_error_message());
    sem_post(&outcome->is_known);
}

static void ask_for_two(tl_status status, const tl_envelope *envelope, void *context) {
    EXPECT(status == TL_OK && envelope->source == 1 && *(int *)context == 1);
    ask_for(2);
}

static void callbacks(void) {
    struct outcome outcome;
    sem_init(&outcome.is_known, 0, 0);
    int values[2] = {0};
    tl_pending *pending;
    OK(tl_start_recv(world, 1, "a", INT(values), &pending));
    OK(tl_on_completion(&pending, ask_for_two, values));
    EXPECT(pending == NULL);
    OK(tl_start_recv_any_tensor(world, NULL, "b", &pending));
    OK(tl_on_completion(&pending, note, &outcome));
    ask_for(1);
    sem_wait(&outcome.is_known);
    EXPECT(outcome.status == TL_OK && outcome.envelope.source == 1);
    EXPECT_INTS(tl_tensor_data(outcome.envelope.tensor), 2);
    OK(tl_tensor_free(outcome.envelope.tensor));

    OK(tl_start_recv(world, 1, "a", INTS(values, 2), &pending));
    OK(tl_on_completion(&pending, note, &outcome));
    ask_for(3);
    sem_wait(&outcome.is_known);
    EXPECT(outcome.status == TL_INVALID_ARGUMENT && strstr(outcome.message, "int32[2]") && !outcome.envelope.tensor);
    EXPECT(recv_int(1, "a") == 3);
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(wait_for_one),
    SCENARIO(wait_for_any),
    SCENARIO(wait_for_all),
    SCENARIO(wait_for_all_ends_at_a_failure),
    SCENARIO(one_call_twice_in_a_list),
    SCENARIO(a_receive_that_is_given_up_consumes_nothing),
    SCENARIO(a_send_that_is_freed_goes_on),
    SCENARIO(cancel_from_another_thread),
    SCENARIO(callbacks),
};

int main(int argc, char **argv) {
    join(2);
    if (rank == 0) {
        RUN_SCENARIO(SCENARIOS, argc, argv);
        ask_for(0);
    } else {
        serve();
        puts("finished");
    }
    leave();
}
