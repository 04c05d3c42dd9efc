// Attaching, and replacing a rank. Rank 1 of two is killed, and the launcher starts it again.

#include <signal.h>

#include "job.h"

static void attach_to_this_job(void) {
    char ticket[TL_TICKET_SIZE];
    REFUSED(tl_invite(world, NULL, ticket, 10), "capacity is 10");
    REFUSED(tl_invite(world, &(tl_invitation){.expires_in = -1}, ticket, sizeof ticket), "-1");
    OK(tl_invite(world, &(tl_invitation){.expires_in = 600, .address = "127.0.0.1"}, ticket, sizeof ticket));
    EXPECT(strstr(ticket, "loopback-only") != NULL);

    tl_world *guest;
    int number = 0;
    int ranks[1];
    size_t count;
    REFUSED(tl_attach(NULL, &guest), "ticket is NULL");
    REFUSED(tl_attach("tensorlane-ticket,", &guest), "cut off");
    OK(tl_attach(ticket, &guest));
    EXPECT(tl_rank(guest) == 2 && tl_size(guest) == 2);
    OK(tl_next_arrival(world, &number));
    OK(tl_attached(world, ranks, LENGTH(ranks), &count));
    EXPECT(number == 2 && count == 1 && ranks[0] == 2);
    OK(tl_send(guest, 0, "x", INT(&number)));
    EXPECT(recv_int(2, "x") == 2);

    OK(tl_detach(world, 2));
    OK(tl_next_departure(world, &number));
    FAILS(tl_recv(guest, 0, "x", INT(&number)), TL_UNAVAILABLE, "rank");
    OK(tl_close(guest));
    OK(tl_revoke(world, ticket));
    FAILS(tl_attach(ticket, &guest), TL_PERMISSION_DENIED, "revoked");
}

int main(void) {
    join(2);
    if (rank == 1) {
        if (tl_restarts(world) == 0) {
            recv_int(0, "die");
            raise(SIGKILL);
        }
        send_int(0, "back", tl_restarts(world));
    } else {
        attach_to_this_job();
        send_int(1, "die", 0);
        int ranks[2];
        size_t count = 0;
        while (count == 0) {
            OK(tl_restarted(world, ranks, LENGTH(ranks), &count));
            usleep(1000);
        }
        bool accepted = false;
        FAILS(tl_recv(world, 1, "back", INT(ranks)), TL_UNAVAILABLE, "restarted");
        OK(tl_accept(world, 1, &accepted));
        EXPECT(accepted && recv_int(1, "back") == 1);
    }
    leave();
    puts("finished");
}
