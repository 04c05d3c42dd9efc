// Joining from inside an MPI program of four ranks.

#include <sched.h>

#include <tensorlane_mpi.h>

#include "job.h"

static void start_mpi(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
}

// The world must have the communicator's ranks, in its order, and agree with MPI on what they hold.
static void expect_same_ranks(tl_world *joined, MPI_Comm comm) {
    int index;
    int size;
    MPI_Comm_rank(comm, &index);
    MPI_Comm_size(comm, &size);
    EXPECT(tl_rank(joined) == index && tl_size(joined) == size);

    int ours[4] = {0};
    int theirs[4] = {0};
    tl_group *all;
    tl_pending *pending;
    OK(tl_group_new(joined, "all", NULL, 0, &all));
    OK(tl_start_all_gather(all, INT(&rank), INTS(ours, size), &pending));
    MPI_Allgather(&rank, 1, MPI_INT, theirs, 1, MPI_INT, comm);
    OK(tl_wait(&pending, NULL));
    OK(tl_group_free(all));
    EXPECT(memcmp(ours, theirs, sizeof ours) == 0);
}

static int broadcast(void *bytes, size_t size, void *context) {
    return MPI_Bcast(bytes, (int)size, MPI_BYTE, 0, *(MPI_Comm *)context);
}

static void several_worlds_at_once(void) {
    start_mpi();
    cpu_set_t before;
    cpu_set_t after;
    EXPECT(sched_getaffinity(0, sizeof before, &before) == 0);

    MPI_Comm comms[5] = {MPI_COMM_WORLD, MPI_COMM_SELF};
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, -rank, &comms[2]);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &comms[3]);
    MPI_Comm_split(MPI_COMM_WORLD, rank == 0, -rank, &comms[4]);

    // A receive of the program's that matches anything must not get the join's bytes.
    int greeting = -1;
    MPI_Request request;
    MPI_Irecv(&greeting, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    tl_world *worlds[5];
    for (int index = 0; index < 4; index++) {
        OK(tl_join_mpi(comms[index], &worlds[index]));
    }
    OK(tl_join_with_broadcast(rank == 0 ? 0 : 3 - rank, rank == 0 ? 1 : 3, broadcast, &comms[4], &worlds[4]));
    MPI_Send(&rank, 1, MPI_INT, rank ^ 1, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(greeting == (rank ^ 1));

    for (int index = 0; index < 5; index++) {
        expect_same_ranks(worlds[index], comms[index]);
    }
    EXPECT(sched_getaffinity(0, sizeof after, &after) == 0 && CPU_EQUAL(&before, &after));
    for (int index = 1; index < 5; index++) {
        OK(tl_close(worlds[index]));
    }
    int sum = 0;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(sum == 6);
    for (int index = 2; index < 5; index++) {
        MPI_Comm_free(&comms[index]);
    }
    MPI_Finalize();

    world = worlds[0];
    send_int(rank ^ 1, "after MPI", rank);
    EXPECT(recv_int(rank ^ 1, "after MPI") == (rank ^ 1));
    leave();
}

static int fail_to_gather(const void *ours, void *all, size_t size, void *context) {
    (void)ours;
    (void)all;
    (void)size;
    return *(int *)context;
}

static int fail_to_broadcast(void *bytes, size_t size, void *context) {
    return fail_to_gather(bytes, bytes, size, context);
}

static void failures_leave_mpi_working(void) {
    REFUSED(tl_join_mpi(MPI_COMM_WORLD, &world), "MPI_Init");
    start_mpi();
    REFUSED(tl_join_mpi(MPI_COMM_WORLD, NULL), "world is NULL");
    world = (tl_world *)&rank;
    REFUSED(tl_join_mpi(MPI_COMM_NULL, &world), "comm is MPI_COMM_NULL");
    EXPECT(world == NULL);

    MPI_Comm half;
    MPI_Comm bridge;
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, rank < 2 ? 2 : 0, 0, &bridge);
    REFUSED(tl_join_mpi(bridge, &world), "intercommunicator");
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&half);

    int code = 42;
    EXPECT(tl_join_with_all_gather(rank, 4, fail_to_gather, &code, &world) != TL_OK);
    EXPECT(strstr(tl_error_message(), "returned 42") && world == NULL);
    EXPECT(tl_join_with_broadcast(rank, 4, fail_to_broadcast, &code, &world) != TL_OK);
    EXPECT(strstr(tl_error_message(), "returned 42") && world == NULL);

    // With this timeout, a rank that waited for the wrong one would never end.
    setenv("TENSORLANE_JOIN_TIMEOUT", "100000s", 1);
    for (int wrong = 0; wrong < 4; wrong += 3) {
        if (rank == wrong) {
            setenv("TENSORLANE_PEER_TIMEOUT", "soon", 1);
        }
        EXPECT(tl_join_mpi(MPI_COMM_WORLD, &world) == TL_INVALID_ARGUMENT);
        EXPECT(strstr(tl_error_message(), "TENSORLANE_PEER_TIMEOUT") && world == NULL);
        EXPECT(rank == wrong || tl_error_rank() == wrong);
        unsetenv("TENSORLANE_PEER_TIMEOUT");
    }

    OK(tl_join_mpi(MPI_COMM_WORLD, &world));
    expect_same_ranks(world, MPI_COMM_WORLD);
    OK(tl_close(world));
    MPI_Finalize();
    REFUSED(tl_join_mpi(MPI_COMM_WORLD, &world), "MPI_Finalize");
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(several_worlds_at_once),
    SCENARIO(failures_leave_mpi_working),
};

int main(int argc, char **argv) {
    RUN_SCENARIO(SCENARIOS, argc, argv);
}
