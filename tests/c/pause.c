// Joins, says so, and uses its world again once standard input ends.

#include "job.h"

int main(void) {
    join(1);
    puts("joined");
    fflush(stdout);
    EXPECT(getchar() == EOF);
    send_int(0, "x", 5);
    EXPECT(recv_int(0, "x") == 5);
    leave();
}
