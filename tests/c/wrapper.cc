// The C++ header, between two ranks.

#include <future>

#include <tensorlane.hpp>

#include "check.h"

using namespace std::chrono_literals;
using namespace tensorlane;

using Ints = std::vector<int>;

#define THROWS(statement, expected, words)                                                                             \
    try {                                                                                                              \
        statement;                                                                                                     \
        expect(false, "it throws: " #statement, __FILE__, __LINE__);                                                   \
    } catch (const Error &error) {                                                                                     \
        expect(error.status() == expected && strstr(error.what(), words), error.what(), __FILE__, __LINE__);           \
    }

struct Particle {
    double mass;
    std::int64_t cell;
};

struct Half {
    std::uint16_t bits;
};

template <> inline constexpr tl_dtype tensorlane::dtype_of<Half> = TL_FLOAT16;

static Ints ints_in(const Tensor &tensor) {
    std::span<const int> elements = tensor.span<int>();
    return Ints(elements.begin(), elements.end());
}

static void arrays() {
    World world = World::join();
    const int peer = 1 - world.rank();
    EXPECT(world.size() == 2 && world.alive() == (Ints{0, 1}) && tl_rank(world.get()) == world.rank());
    EXPECT(world.transport(peer) == "shm");

    double number = 0;
    world.send(peer, std::string("x"), 2.5);
    world.recv(peer, "x", number);
    EXPECT(number == 2.5 && world.counter("bytes_sent") == 8);

    const int cells[3][4] = {{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}};
    world.send(peer, "x", cells);
    Tensor tensor = world.recv(peer, "x");
    EXPECT(tensor.dtype() == TL_INT32 && tensor.shape() == (Shape{3, 4}) && tensor.data<int>()[11] == 11);
    EXPECT((tensor.span<std::array<int, 4>>()[2][1] == 9));
    THROWS(tensor.data<float>(), TL_INVALID_ARGUMENT, "dtype");
    THROWS(tensor.data<int[3]>(), TL_INVALID_ARGUMENT, "last axes");

    Ints into(6, -1);
    world.send(peer, "x", strided(&cells[2][1], 3, -4));
    world.recv(peer, "x", std::span(into).first(3));
    EXPECT(into == (Ints{9, 5, 1, -1, -1, -1}));
    world.send(peer, "x", matrix(&cells[1][2], 2, 2, 4));
    world.recv(peer, "x", matrix(into.data() + 1, 2, 2, 3));
    EXPECT(into == (Ints{9, 6, 7, -1, 10, 11}));
    world.send(peer, "x", tensor);
    Tensor other = world.empty<int>({3, 4});
    world.recv(peer, "x", other);
    EXPECT(ints_in(other) == ints_in(tensor));

    std::vector<Particle> particles{{0.5, 1}, {1.5, 2}, {2.5, 3}};
    world.send(peer, "x", strided(&particles[2], 2, -2));
    Envelope envelope = world.recv_prefix(peer, "x", particles);
    EXPECT(envelope.source() == peer && envelope.dtype() == TL_RECORD && envelope.count() == 2);
    EXPECT(particles[0].cell == 3 && particles[1].cell == 1 && particles[2].cell == 3);
    world.send(peer, "x", Particle{7.5, 8});
    world.recv(peer, "x", particles[0]);
    EXPECT(particles[0].mass == 7.5);
    tensor = world.zeros<Particle>({5});
    EXPECT(tensor.shape() == (Shape{5, sizeof(Particle)}) && tensor.span<Particle>().size() == 5);

    world.send(peer, "x", std::array<Half, 2>{{{1}, {2}}});
    envelope = world.wait_probe(peer, "x");
    EXPECT(envelope.dtype() == TL_FLOAT16 && envelope.shape() == Shape{2});
    EXPECT(world.recv(peer, "x").data<Half>()[1].bits == 2);
    world.send(peer, "x", Ints());
    EXPECT(world.recv_prefix(peer, "x", into).count() == 0);

    THROWS(world.recv(-1, "x", into), TL_INVALID_ARGUMENT, "recv_any");
    THROWS(world.send(peer, "x", {}), TL_INVALID_ARGUMENT, "array is NULL");
    THROWS(world.send(peer, std::string("a\0b", 3), 1), TL_INVALID_ARGUMENT, "name has a NUL");
    World moved = std::move(world);
    THROWS(world.rank(), TL_INVALID_ARGUMENT, "world is NULL");
    moved.close();
    EXPECT(!world && !moved && tensor.data<Particle>()[4].cell == 0);
}

static void any_source() {
    World world = World::join();
    const int peer = 1 - world.rank();
    const Sources from_peer = Sources::among({peer});
    EXPECT(!world.probe(peer, "x") && !world.probe_any("x"));
    THROWS(world.probe_any("x", Sources::among({})), TL_INVALID_ARGUMENT, "sources");
    world.barrier();
    for (int value = 0; value < 7; value++) {
        world.send(peer, "x", value);
    }
    EXPECT(world.wait_probe_any("x").source() == peer && world.probe(peer, "x")->count() == 1);
    EXPECT(world.probe_any("x", from_peer) && !world.probe_any("x", Sources::among({world.rank()})));

    auto [source, tensor] = world.recv_any("x");
    EXPECT(source == peer && ints_in(tensor) == Ints{0});
    int value = -1;
    Ints room(3);
    EXPECT(world.recv_any("x", value, from_peer) == peer && value == 1);
    EXPECT(world.recv_any_prefix("x", room).count() == 1 && room[0] == 2);
    EXPECT(ints_in(world.start_recv_any("x", from_peer).wait().tensor) == Ints{3});
    EXPECT(world.start_recv_any("x", value).wait().source() == peer && value == 4);
    EXPECT(world.start_recv_any_prefix("x", room).wait().count() == 1 && room[0] == 5);
    EXPECT(world.start_recv_prefix(peer, "x", room).wait().count() == 1 && room[0] == 6);
    world.barrier();
    if (world.rank() == 0) {
        THROWS(world.recv_any("x", Sources().fail_on_loss()), TL_UNAVAILABLE, "rank 1");
    }
    world.close();
}

static void pendings() {
    World world = World::join();
    const int self = world.rank();
    int value = 0;
    std::vector<Pending> calls;
    calls.push_back(world.start_recv(self, "a", value));
    calls.emplace_back();
    calls.push_back(world.start_recv(self, "b"));
    EXPECT(!calls[0].is_ready() && !wait_any_timeout(calls, 1ms));
    world.start_send(self, "b", 2).wait();
    EXPECT(wait_any(calls) == 2 && wait_any_timeout(calls, 0s) == 2u);
    world.send(self, "a", 1);
    std::vector<Completion> done = wait_all(calls);
    EXPECT(value == 1 && done[0].source() == self && !done[1].tensor && ints_in(done[2].tensor) == Ints{2});
    EXPECT(!calls[0] && !calls[2]);

    Pending pair[] = {world.start_recv(self, "a"), world.start_recv(self, "b", value)};
    world.send(self, "b", 2.5);
    THROWS(wait_all(pair), TL_INVALID_ARGUMENT, "pendings[1]");
    EXPECT(pair[0] && !pair[1] && world.recv(self, "b").data<double>()[0] == 2.5);
    pair[0] = Pending();
    world.send(self, "a", 3);
    EXPECT(ints_in(world.recv(self, "a")) == Ints{3});

    THROWS(world.with_timeout(1ms).recv(self, "a"), TL_DEADLINE_EXCEEDED, "'a'");
    Cancel cancel;
    Pending cancelled = world.with_cancel(cancel).start_recv(self, "a");
    cancel.cancel();
    THROWS(cancelled.wait(), TL_CANCELLED, "");
    EXPECT(!cancelled);
    THROWS(cancelled.on_completion([owned = Ints(9)](const Error *, Completion) {}), TL_INVALID_ARGUMENT, "NULL");

    std::promise<Ints> received;
    std::future<Ints> result = received.get_future();
    world.start_recv(self, "a").on_completion([](const Error *, Completion) { throw std::logic_error("on purpose"); });
    auto move_only = [promise = std::move(received)](const Error *error, Completion completion) mutable {
        promise.set_value(error ? Ints() : ints_in(completion.tensor));
    };
    world.start_recv(self, "a").on_completion(std::move(move_only));
    world.send(self, "a", 4);
    world.send(self, "a", 5);
    EXPECT(result.get() == Ints{5});

    tl_status told = TL_OK;
    world.start_recv(self, "never").on_completion([&](const Error *error, Completion) { told = error->status(); });
    world.close();
    EXPECT(told == TL_FAILED_PRECONDITION);
}

static void publishing() {
    World world = World::join();
    const int peer = 1 - world.rank();
    Ints large(50000, world.rank());
    Ints copy(large.size());
    Registration registration = world.register_array(large);
    Pending send = world.start_send_in_place(peer, "x", large);
    world.recv(peer, "x", copy);
    send.wait();
    EXPECT(copy.back() == peer);

    world.publish("model", 3, {{"w", Ints{5, 6, 7}}, {"b", 0.5}});
    world.publish_in_place("large", 1, {{"all", large}});
    {
        PublishedSet set = world.open_at_least(peer, "model", 1);
        auto entries = set.list();
        EXPECT(set.version() == 3 && entries.size() == 2 && entries[1].first == "b");
        EXPECT(entries[0].second.shape() == Shape{3} && ints_in(set.fetch("w")) == (Ints{5, 6, 7}));
        EXPECT(ints_in(set.fetch("w", Part::blocks(0, {2, 0}))) == (Ints{7, 5}));
        EXPECT(set.fetch("w", Part::blocks(0, {})).nbytes() == 0);
        Ints w(3);
        double b = 0;
        world.open(peer, "model").fetch_all({{"w", w}, {"b", b}});
        EXPECT(w == (Ints{5, 6, 7}) && b == 0.5);
        world.open_version(peer, "model", 3).fetch("w", std::span(w).first(2), Part::slice(0, 1, 3));
        EXPECT(w == (Ints{6, 7, 7}));
        THROWS(world.open_version(peer, "model", 2), TL_NOT_FOUND, "'model'");
        THROWS(set.fetch_all({{"w", {}}}), TL_INVALID_ARGUMENT, "'w' has no array");
        EXPECT(ints_in(world.open_at_least(peer, "large", 1).fetch("all")) == copy);
    }
    world.send(peer, "done", true);
    world.recv(peer, "done");
    EXPECT(world.withdraw("large") && !world.withdraw("large"));
    registration.close();
    EXPECT(!registration);
    world.close();
}

static void collectives() {
    World world = World::join();
    const int rank = world.rank();
    Group all = world.group("all").with_timeout(1h);
    EXPECT(all.index() == rank && all.size() == 2 && all.split(0, -rank).ranks() == (Ints{1, 0}));
    EXPECT(!all.split(-1) && world.group("self", {rank}).size() == 1);

    const Ints ours{10 * rank + 1, 10 * rank + 2};
    const Counts counts{0, 2};
    for (bool is_started : {false, true}) {
#define CALL(function, ...) (is_started ? void(all.start_##function(__VA_ARGS__).wait()) : all.function(__VA_ARGS__))
#define MAKE(function, ...) (is_started ? all.start_##function(__VA_ARGS__).wait().tensor : all.function(__VA_ARGS__))
        Ints two(2);
        Ints four(4);
        Ints one(1);
        CALL(barrier, );
        CALL(all_reduce, ours, two, Reduce::Sum);
        EXPECT(two == (Ints{12, 14}));
        CALL(all_reduce, two, Reduce::Product);
        EXPECT(two == (Ints{144, 196}));
        CALL(reduce, ours, rank == 1 ? MutableArray(two) : MutableArray(), Reduce::Min, 1);
        EXPECT(two == (rank == 1 ? Ints{1, 2} : Ints{144, 196}));
        CALL(broadcast, two, 1);
        EXPECT(two == (Ints{1, 2}));
        CALL(scan, ours, two, Reduce::Sum);
        EXPECT(two == (rank == 1 ? Ints{12, 14} : Ints{1, 2}));
        CALL(exclusive_scan, ours, two, Reduce::Sum);
        EXPECT(two == (Ints{rank, 2 * rank}));
        Counts places(2);
        const Counts labels{rank + 50, rank + 60};
        CALL(all_reduce_loc, ours, two, places, Reduce::Max, labels);
        EXPECT(two == (Ints{11, 12}) && places == (Counts{51, 61}));
        CALL(gather, ours, matrix(four.data(), 2, 2), 1);
        EXPECT(four == (rank == 1 ? Ints{1, 2, 11, 12} : Ints(4)));
        CALL(all_gather, ours, four);
        EXPECT(four == (Ints{1, 2, 11, 12}));
        CALL(scatter, ours, one, 1);
        EXPECT(one[0] == 11 + rank);
        CALL(reduce_scatter, ours, one, Reduce::Sum);
        EXPECT(one[0] == 12 + 2 * rank);
        CALL(all_to_all, ours, two);
        EXPECT(two == (Ints{1 + rank, 11 + rank}));

        Ints share(counts[rank]);
        CALL(scatterv, ours, rank == 0 ? counts : Counts(), share, 0);
        EXPECT(rank == 0 || share == (Ints{1, 2}));
        CALL(reduce_scatterv, ours, counts, share, Reduce::Max);
        EXPECT(rank == 0 || share == (Ints{11, 12}));
        Counts received;
        EXPECT(ints_in(MAKE(all_gatherv, share, &received)) == (Ints{11, 12}) && received == counts);
        Tensor gathered = MAKE(gatherv, ours, 1);
        EXPECT(rank == 0 ? !gathered : ints_in(gathered) == four);
        EXPECT(ints_in(MAKE(all_to_allv, ours, counts, &received)) == (rank == 1 ? four : Ints()));
        EXPECT(received == Counts(2, counts[rank]));
    }
    THROWS(all.all_to_allv(ours, rank == 0 ? Counts{2} : counts), TL_INVALID_ARGUMENT,
           rank == 0 ? "counts has 1 elements, but the group has 2" : "counts");
    world.barrier();
    world.close();
}

static void joins() {
    World first = World::join();
    Group all = first.group("all");
    const int rank = first.rank();
    auto all_gather = [&](const void *ours, void *theirs, std::size_t size) {
        all.all_gather(strided(static_cast<const char *>(ours), size), strided(static_cast<char *>(theirs), 2 * size));
    };
    auto broadcast = [&](void *bytes, std::size_t size) {
        all.broadcast(std::span(static_cast<char *>(bytes), size), 0);
    };
    World worlds[] = {World::join_with_all_gather(rank, 2, all_gather), World::join_with_broadcast(rank, 2, broadcast),
                      first.duplicate()};
    for (World &world : worlds) {
        int sum = world.rank() + 1;
        world.group("all").all_reduce(sum, Reduce::Sum);
        EXPECT(sum == 3 && world.rank() == rank);
    }

    int caught = 0;
    try {
        World::join_with_all_gather(rank, 2, [](const void *, void *, std::size_t) { throw 20; });
    } catch (int thrown) {
        caught += thrown;
    }
    try {
        World::join_with_broadcast(rank, 2, [](void *, std::size_t) { throw 22; });
    } catch (int thrown) {
        caught += thrown;
    }
    EXPECT(caught == 42);
    THROWS(World::join_with_all_gather(2, 2, all_gather), TL_INVALID_ARGUMENT, "rank");

    first.barrier();
    if (rank == 1) {
        worlds[0].abort("on purpose");
    }
    try {
        worlds[0].recv(1 - rank, "never");
        EXPECT(false);
    } catch (const Error &error) {
        EXPECT(error.status() == TL_ABORTED && strstr(error.what(), "on purpose") && (rank == 1 || error.rank() == 1));
    }
    first.barrier();
}

// Rank 0 takes what was sent only once rank 1 has caught its exception, so a destructor that waited would hang.
static void unwinding_does_not_wait_for_peers() {
    World outer = World::join();
    Ints large(100000, 7);
    try {
        World world = outer.duplicate();
        if (world.rank() == 0) {
            outer.recv(1, "caught");
            EXPECT(ints_in(world.recv(1, "x")) == large);
            THROWS(world.recv(1, "never"), TL_UNAVAILABLE, "rank 1");
        } else {
            Group all = world.group("all");
            Pending send = world.start_send(0, "x", large);
            Pending receive = world.start_recv(0, "never", large);
            world.send(5, "x", large);
        }
    } catch (const Error &error) {
        EXPECT(outer.rank() == 1 && strstr(error.what(), "tl_send: to "));
        outer.send(0, "caught", true);
    }
    outer.close();
}

static void close_reports() {
    World world = World::join();
    if (world.rank() == 1) {
        world.send(0, "x", Ints(100000));
        THROWS(world.close(), TL_UNAVAILABLE, "rank 0");
        EXPECT(!world);
    } else {
        THROWS(world.recv(1, "never"), TL_UNAVAILABLE, "rank 1");
    }
}

// This is made before the library sets its exit handler, so it is destroyed after that has run.
static struct Statics {
    World world;
    Group all;
    Tensor tensor;
    Pending pending;

    ~Statics() { world.close(); }
} statics;

static void close_in_a_destructor_of_a_static() {
    World &world = statics.world = World::join();
    statics.all = world.group("all");
    statics.tensor = world.zeros<int>({100000});
    statics.all.barrier();
    if (world.rank() == 1) {
        statics.tensor.data<int>()[99999] = 4;
        statics.pending = world.start_send_in_place(0, "x", statics.tensor);
    } else {
        THROWS(world.recv(1, "never"), TL_UNAVAILABLE, "rank 1");
        world.recv(1, "x", statics.tensor);
        EXPECT(statics.tensor.data<int>()[99999] == 4);
    }
}

// Rank 1 does not call close(), so its exit must report the loss.
static void lose_a_tensor() {
    World world = World::join();
    if (world.rank() == 1) {
        world.send(0, "x", Ints(100000));
    } else {
        THROWS(world.recv(1, "never"), TL_UNAVAILABLE, "rank 1");
    }
}

static void attaching() {
    World world = World::join();
    EXPECT(world.restarts() == 0 && world.restarted().empty() && !world.accept(1 - world.rank()));
    if (world.rank() == 0) {
        const std::string ticket = world.invite();
        World guest = World::attach(ticket);
        EXPECT(world.next_arrival() == guest.rank() && world.attached() == Ints{2});
        world.revoke(ticket);
        world.detach(2);
        EXPECT(world.next_departure() == 2);
    }
    world.barrier();
}

static const scenario SCENARIOS[] = {
    SCENARIO(attaching),
    SCENARIO(arrays),
    SCENARIO(any_source),
    SCENARIO(pendings),
    SCENARIO(publishing),
    SCENARIO(collectives),
    SCENARIO(joins),
    SCENARIO(unwinding_does_not_wait_for_peers),
    SCENARIO(close_reports),
    SCENARIO(close_in_a_destructor_of_a_static),
    SCENARIO(lose_a_tensor),
};

int main(int argc, char **argv) {
    RUN_SCENARIO(SCENARIOS, argc, argv);
}
