/* Prints how many nanoseconds a cache line takes to cross between the first two cores that this process may use.
 * A hypervisor that moves the cores apart changes that figure, and with it the time of every transfer. */
#include "harness.h"
#include <pthread.h>
#include <stdatomic.h>

/* Some pages are slower than others in one placement, so each line has its own, and a low quantile counts. */
enum { LINES = 48, HOPS = 32, UNTIMED_HOPS = 4 };

static struct {
    _Alignas(4096) _Atomic int hops;
} lines[LINES];

static double cross(_Atomic int *line, int side) {
    double start = 0;
    for (int hop = side; hop <= UNTIMED_HOPS + HOPS; hop += 2) {
        while (atomic_load_explicit(line, memory_order_acquire) != hop) {}
        if (hop == UNTIMED_HOPS) start = now_us();
        atomic_store_explicit(line, hop + 1, memory_order_release);
    }
    return (now_us() - start) * 1e3 / HOPS;
}

static void *answer(void *unused) {
    pin(1);
    for (int line = 0; line < LINES; line++) cross(&lines[line].hops, 1);
    return unused;
}

int main(void) {
    pthread_t other;
    double times[LINES];
    require(pthread_create(&other, NULL, answer, NULL) == 0, "pthread_create");
    pin(0);
    for (int line = 0; line < LINES; line++) times[line] = cross(&lines[line].hops, 0);
    qsort(times, LINES, sizeof *times, ascending);
    printf("%.1f\n", times[LINES / 8]);
    return pthread_join(other, NULL);
}
