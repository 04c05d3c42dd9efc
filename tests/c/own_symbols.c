// A program that has its own symbols with names that the static library also uses. Neither may get the other's.

#include "job.h"

int ibv_get_device_list(void) {
    return 1;
}

int rdma_create_id(void) {
    return 2;
}

int rust_eh_personality(void) {
    return 4;
}

int main(void) {
    join(1);
    send_int(0, "x", ibv_get_device_list() + rdma_create_id() + rust_eh_personality());
    printf("%s %d\n", tl_version(), recv_int(0, "x"));
    leave();
}
