// Rank 0 publishes sets, and rank 1 reads them.

#include "job.h"

static const char *const NAMES[] = {"w", "b"};

// "w" is a 3 by 4 matrix that counts from 100 times the version, and "b" is its last column.
static void publish(uint64_t version) {
    int *cells = counting(12, 100 * (int)version);
    tl_array arrays[] = {tl_matrix(cells, TL_INT32, 3, 4, 4), tl_strided(cells + 3, TL_INT32, 3, 4)};
    OK(tl_publish(world, "model", version, 2, NAMES, arrays));
    free(cells);
}

static void whole_arrays_and_parts(void) {
    if (rank == 0) {
        publish(1);
        return;
    }
    tl_set *set;
    uint64_t version;
    size_t count;
    OK(tl_open_at_least(world, 0, "model", 0, &set));
    OK(tl_set_info(set, &version, &count));
    EXPECT(version == 1 && count == 2);
    const char *name;
    tl_envelope entry;
    OK(tl_set_entry(set, 0, &name, &entry));
    EXPECT(strcmp(name, "w") == 0 && entry.dtype == TL_INT32 && entry.ndim == 2 && entry.count == 12);
    OK(tl_set_entry(set, 1, &name, &entry));
    EXPECT(strcmp(name, "b") == 0 && entry.source == 0 && entry.ndim == 1 && entry.shape[0] == 3);

    int w[12] = {0};
    int b[3] = {0};
    OK(tl_fetch_all(set, 2, NAMES, (tl_array[]){tl_matrix(w, TL_INT32, 3, 4, 4), tl_vector(b, TL_INT32, 3)}));
    EXPECT(counts_from(w, 12, 100));
    EXPECT_INTS(b, 103, 107, 111);
    OK(tl_fetch(set, "b", NULL, REF(tl_strided(b + 2, TL_INT32, 3, -1))));
    EXPECT_INTS(b, 111, 107, 103);
    OK(tl_fetch(set, "w", &(tl_part){.axis = 1, .start = 1, .stop = 3}, REF(tl_matrix(w, TL_INT32, 3, 2, 2))));
    EXPECT_INTS(w, 101, 102, 105, 106, 109, 110);

    tl_tensor *tensor;
    OK(tl_fetch_tensor(set, "w", &(tl_part){.indexes = (int64_t[]){2, 0}, .count = 2}, &tensor));
    EXPECT_INTS(tl_tensor_data(tensor), 108, 109, 110, 111, 100, 101, 102, 103);
    OK(tl_tensor_free(tensor));
    FAILS(tl_fetch_tensor(set, "v", NULL, &tensor), TL_NOT_FOUND, "'v'");
    OK(tl_set_free(set));
}

static void a_reader_keeps_its_version(void) {
    if (rank == 0) {
        recv_int(1, "go");
        publish(1);
        recv_int(1, "go");
        publish(2);
        recv_int(1, "go");
        bool was_published = false;
        OK(tl_withdraw(world, "model", &was_published));
        EXPECT(was_published);
        OK(tl_withdraw(world, "model", &was_published));
        EXPECT(!was_published);
        send_int(1, "withdrawn", 0);
        return;
    }
    tl_set *sets[4];
    FAILS(tl_open(world, 0, "model", &sets[0]), TL_NOT_FOUND, "'model'");
    send_int(0, "go", 0);
    OK(tl_open_at_least(world, 0, "model", 1, &sets[0]));
    send_int(0, "go", 0);
    OK(tl_open_at_least(world, 0, "model", 2, &sets[1]));
    OK(tl_open(world, 0, "model", &sets[2]));
    FAILS(tl_open_version(world, 0, "model", 1, &sets[3]), TL_NOT_FOUND, "'model'");
    OK(tl_open_version(world, 0, "model", 2, &sets[3]));
    send_int(0, "go", 0);
    recv_int(0, "withdrawn");
    for (size_t index = 0; index < LENGTH(sets); index++) {
        int b[3] = {0};
        OK(tl_fetch(sets[index], "b", NULL, INTS(b, 3)));
        EXPECT(b[0] == (index == 0 ? 103 : 203));
        OK(tl_set_free(sets[index]));
    }
    FAILS(tl_open(world, 0, "model", &sets[0]), TL_NOT_FOUND, "'model'");
}

static void an_array_published_in_place_stays_registered(void) {
    enum { COUNT = 100000 };
    int *values = counting(COUNT, rank == 0 ? 5 : 0);
    if (rank == 0) {
        tl_world *hurried = impatient();
        tl_registration *registration;
        OK(tl_register(hurried, INTS(values, COUNT), &registration));
        OK(tl_publish_in_place(world, "model", 1, 1, NAMES, INTS(values, COUNT)));
        FAILS(tl_deregister(registration), TL_DEADLINE_EXCEEDED, "still has the array");
        recv_int(1, "read");
        OK(tl_withdraw(world, "model", NULL));
        tl_status status;
        do {
            status = tl_deregister(registration);
        } while (status == TL_DEADLINE_EXCEEDED);
        OK(status);
        OK(tl_world_free(hurried));
    } else {
        tl_set *set;
        OK(tl_open_at_least(world, 0, "model", 1, &set));
        OK(tl_fetch(set, "w", NULL, INTS(values, COUNT)));
        EXPECT(counts_from(values, COUNT, 5));
        OK(tl_set_free(set));
        send_int(0, "read", 0);
    }
    free(values);
}

static void close_early(void) {
    OK(tl_close(world));
    world = NULL;
}

static void the_publisher_closes_before_its_reader(void) {
    if (rank == 0) {
        publish(1);
        recv_int(1, "opened");
        close_early();
        return;
    }
    tl_set *set;
    int b[3] = {0};
    OK(tl_open_at_least(world, 0, "model", 1, &set));
    send_int(0, "opened", 0);
    FAILS(tl_recv(world, 0, "never", INT(b)), TL_UNAVAILABLE, "rank 0");
    // Whether its memory can still be read depends on the transport.
    tl_status status = tl_fetch(set, "b", NULL, INTS(b, 3));
    EXPECT(status == TL_OK ? b[2] == 111 : status == TL_UNAVAILABLE);
    OK(tl_set_free(set));
    close_early();
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(whole_arrays_and_parts),
    SCENARIO(a_reader_keeps_its_version),
    SCENARIO(an_array_published_in_place_stays_registered),
    SCENARIO(the_publisher_closes_before_its_reader),
};

int main(int argc, char **argv) {
    join(2);
    RUN_SCENARIO(SCENARIOS, argc, argv);
    if (world) {
        // A barrier may overtake the release of a set, but a send does not.
        send_int(1 - rank, "done", 0);
        recv_int(1 - rank, "done");
        leave();
    }
}
