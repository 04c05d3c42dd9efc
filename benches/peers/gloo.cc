/* The collectives of `tensorlane bench` on Gloo, which has only TCP here.
 * Usage: gloo FOLDER, under Open MPI's mpirun. The ways are allreduce and broadcast. */
#include "harness.h"

#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

static int number(const char *variable) {
    require(getenv(variable), variable);
    return atoi(getenv(variable));
}

/* A call takes so long that a sample needs no batch, and a turn only a few samples. */
static double play(const std::shared_ptr<gloo::Context> &context, const Turn &turn) {
    const int size = context->size;
    const bool reduces = is_way(&turn, "allreduce");
    const size_t count = turn.len / 4;
    float *values = (float *)allocate(turn.len);
    float *sums = (float *)allocate(turn.len);
    write_ramp(values, count, 0, context->rank, 1);
    Timing timing = start_timing(std::min(turn.samples, (size_t)30), reduces ? 1 : size);
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        if (reduces) {
            gloo::AllreduceOptions options(context);
            options.setInput(values, count);
            options.setOutput(sums, count);
            options.setReduceFunction(static_cast<void (*)(void *, const void *, const void *, size_t)>(gloo::sum<float>));
            gloo::allreduce(options);
        }
        for (int root = 0; !reduces && root < size; root++) {
            gloo::BroadcastOptions options(context);
            options.setOutput(values, count);
            options.setRoot(root);
            gloo::broadcast(options);
        }
    }
    if (reduces) check_ramp(sums, count, 0, size * (size - 1) / 2, size);
    else check_ramp(values, count, 0, 0, 1);
    free(values);
    free(sums);
    return finish_timing(&timing);
}

static void barrier(const std::shared_ptr<gloo::Context> &context) {
    gloo::BarrierOptions options(context);
    gloo::barrier(options);
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: gloo FOLDER");
    const int rank = number("OMPI_COMM_WORLD_RANK");
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, number("OMPI_COMM_WORLD_SIZE"));
    gloo::rendezvous::FileStore store(argv[1]);
    context->connectFullMesh(store, device);
    FILE *turns = open_turns(argv[1], rank);
    barrier(context);
    say_ready(rank);
    for (Turn turn; next_turn(turns, &turn);) {
        const double micros = play(context, turn);
        barrier(context);
        end_turn(rank, micros);
    }
}
