// The world of a C test program, and short forms of the calls that its ranks keep in step with.

#ifndef JOB_H
#define JOB_H

#include "check.h"

// A pointer to a description that lasts to the end of the block.
#define REF(array) ((const tl_array[]){array})
#define INT(pointer) REF(tl_scalar(pointer, TL_INT32))
#define INTS(pointer, count) REF(tl_vector(pointer, TL_INT32, count))

// Checks the first ints at a pointer.
#define EXPECT_INTS(pointer, ...) EXPECT(memcmp(pointer, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)

static tl_world *world;
static int rank;

static inline void join(int size) {
    OK(tl_join(&world));
    EXPECT(tl_size(world) == size);
    rank = tl_rank(world);
}

static inline void leave(void) {
    OK(tl_barrier(world));
    OK(tl_close(world));
}

static inline void send_int(int to, const char *name, int value) {
    OK(tl_send(world, to, name, INT(&value)));
}

static inline int recv_int(int source, const char *name) {
    int value = -1;
    OK(tl_recv(world, source, name, INT(&value)));
    return value;
}

// A handle for waits that are meant to time out.
static inline tl_world *impatient(void) {
    tl_world *handle;
    OK(tl_with_timeout(world, 0.02, &handle));
    return handle;
}

// `count` ints from `first` up, for the caller to free.
static inline int *counting(size_t count, int first) {
    int *values = malloc(count * sizeof(int));
    EXPECT(values != NULL);
    for (size_t index = 0; index < count; index++) {
        values[index] = first + (int)index;
    }
    return values;
}

static inline bool counts_from(const int *values, size_t count, int first) {
    size_t index = 0;
    while (index < count && values[index] == first + (int)index) {
        index++;
    }
    return index == count;
}

#endif
