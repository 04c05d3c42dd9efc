/* The one-copy limit: two processes pass a flag back and forth, and each copies the other's shared
 * buffer into its own. Nothing is matched, counted or released.
 * Usage: limit memcpy|stream|rotate|view TOUCH BYTES SAMPLES, where TOUCH is 0 or 1. It prints the median
 * microseconds. "stream" uses non-temporal stores where the processor has them.
 * "rotate" writes each tensor to the next part of a larger buffer. So does "view", and copies nothing.
 * Those two make sense only with every byte touched, since otherwise nothing is written. */
#include "harness.h"
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { COLLAPSE = 25 }; /* MADV_COLLAPSE, which older headers lack */

typedef struct {
    _Alignas(128) _Atomic uint64_t round;
} Flag;

static char *shared(size_t len) {
    len = round_up(len, HUGE_PAGE);
    int fd = memfd_create("limit", 0);
    require(fd >= 0 && ftruncate(fd, len) == 0, "memfd");
    char *area = mmap(NULL, len + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *start = (char *)round_up((uintptr_t)area, HUGE_PAGE);
    require(mmap(start, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == start, "mmap");
    for (size_t at = 0; at < len; at += HUGE_PAGE) start[at] = 0;
    madvise(start, len, COLLAPSE);
    return start;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void stream_vectors(char *to, const char *from, size_t len) {
    for (size_t at = 0; at < len; at += 32)
        _mm256_stream_si256((__m256i *)(to + at), _mm256_load_si256((const __m256i *)(from + at)));
    _mm_sfence();
}
#endif

static void copy(bool stream, char *to, const char *from, size_t len) {
#ifdef __x86_64__
    if (stream && len % 32 == 0 && __builtin_cpu_supports("avx2")) {
        stream_vectors(to, from, len);
        return;
    }
#endif
    (void)stream;
    memcpy(to, from, len);
}

int main(int argc, char **argv) {
    require(argc == 5, "usage: limit memcpy|stream|rotate|view TOUCH BYTES SAMPLES");
    bool stream = strcmp(argv[1], "stream") == 0, view = strcmp(argv[1], "view") == 0;
    bool touch = atoi(argv[2]);
    size_t len = strtoull(argv[3], NULL, 10);
    Flag *flags = (Flag *)shared(2 * sizeof(Flag));
    bool rotates = view || strcmp(argv[1], "rotate") == 0;
    size_t room = len + (rotates ? ROTATION : 0);
    char *sources[] = {shared(room), shared(room)}, *destinations[] = {shared(len), shared(len)};
    pid_t child = fork();
    require(child >= 0, "fork");
    int rank = child == 0;
    if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(rank);
    memset(sources[rank], 0, room);
    write_stamp(sources[rank], len, 7 + rank);

    uint64_t turn = 0;
    size_t at = 0;
    Timing timing = start_timing(strtoull(argv[4], NULL, 10), 2 * batch(len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t hop = 0; hop < timing.operations; hop++) {
            int sender = turn++ % 2;
            if (touch && sender == 0) at = rotate(at, len, room);
            if (sender == rank) {
                if (touch) write_stamp(sources[rank] + at, len, turn);
                atomic_store_explicit(&flags[rank].round, turn, memory_order_release);
            } else {
                while (atomic_load_explicit(&flags[sender].round, memory_order_acquire) != turn) {}
                if (!view) copy(stream, destinations[rank], sources[sender] + at, len);
                if (touch) check_stamp(view ? sources[sender] + at : destinations[rank], len, turn);
            }
        }
    }
    if (!touch) check_stamp(destinations[rank], len, 8 - rank);
    if (rank == 0) printf("%.4f\n", finish_timing(&timing));
    int status = 0;
    return rank == 0 && (waitpid(child, &status, 0) != child || status != 0);
}
