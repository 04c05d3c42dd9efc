//! Ranks in separate guests, joined by two rails. With no memory to share, `auto` picks `verbs`.

use std::thread;

use ErrorKind::*;

use crate::harness::*;
use crate::verbs::rxe_counter;

fn in_two_guests(main: impl FnOnce() -> Result<()>) {
    if is_isolated() {
        let job = Job::of(2).alone().define(main);
        let mut network = Network::new();
        job.on(&[&network.guest(2), &network.guest(2)]).spawn_all().finish();
    }
}

#[test]
fn reads_are_striped_over_rails_until_a_port_goes_down() {
    const LEN: usize = 16 * MIB;
    in_two_guests(|| {
        // F5: one end of the second rail has ordinary frames.
        if given("TENSORLANE_RANK") == "1" {
            shell("ip link set eth1 mtu 1500");
        }
        let world = World::join()?;
        let me = world.rank();
        let other = 1 - world.rank();
        let far = other + 1;
        let rails = format!(
            "rxe0:1 to RoCE v2 192.0.2.{far}, MTU 4096; \
             rxe1:1 to RoCE v2 198.51.100.{far}, MTU 1024"
        );
        eventually(|| !world.route(other).unwrap().reason.contains("being tried"));
        let route = world.route(other)?;
        assert!(route.transport == Transport::Verbs && route.reason.ends_with(&rails), "{route:?}");
        world.publish("x", pattern(&world, me as u64, LEN))?;
        signal(&world, other);
        await_signal(&world, other);
        let published = world.open(other, "x")?;
        assert_pattern(&published.read()?, other as u64, LEN);
        for (device, mtu) in [("rxe0", 4096), ("rxe1", 1024)] {
            assert!(rxe_counter(device, "rcvd_pkts") * mtu > LEN / 8, "{device} was hardly used");
        }
        signal(&world, other);
        await_signal(&world, other);

        let cut = (me == 0).then(|| thread::spawn(|| shell("ip link set eth1 down")));
        let read = || published.read().map(|it| assert_pattern(&it, other as u64, LEN));
        let error = fails(std::iter::repeat(()).try_for_each(|()| read()), Unavailable, "rxe1:1");
        assert!(error.to_string().contains("the port went down"), "{error}");
        assert_eq!(error.rank(), Some(other));
        cut.map(thread::JoinHandle::join);
        world.withdraw("x")?;
        eventually(|| world.memory_usage().in_use == 0 && crate::verbs::queue_pairs() == 0);
        Ok(())
    });
}

/// F16.
#[test]
fn a_device_that_cannot_make_queues_is_skipped_with_the_reason() {
    in_two_guests(|| {
        shell(&format!(
            "cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control; mkdir job
             echo 'rxe0 hca_object=2' >job/rdma.max; echo {} >job/cgroup.procs",
            std::process::id()
        ));
        let world = World::join()?;
        let other = 1 - world.rank();
        let reason = world.route(other)?.reason;
        assert!(
            reason.contains("rxe1:1 to") && reason.contains("rxe0 is skipped: cannot make"),
            "{reason}"
        );
        world.send(other, "x", pattern(&world, 0, MIB))?;
        assert_pattern(&world.recv(other, "x")?, 0, MIB);
        world.close()
    });
}

#[test]
fn a_rail_that_drops_long_packets_is_left_out_and_one_that_dies_in_use_is_an_error() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).alone().define(|| {
        let world = World::join()?;
        let other = 1 - world.rank();
        let reason = world.route(other)?.reason;
        for words in ["rxe1:1 to RoCE v2 198.51.100.", "left out: from rxe0:1", "RDMA_MTU"] {
            assert!(reason.contains(words), "{words:?} is not in {reason}");
        }
        world.publish("x", pattern(&world, 0, MIB))?;
        signal(&world, other);
        await_signal(&world, other);
        let published = world.open(other, "x")?;
        assert_pattern(&published.read()?, 0, MIB);
        say("reading");
        let failed = std::iter::repeat(()).try_for_each(|()| published.read().map(drop));
        assert_eq!(fails(failed, Unavailable, "retry counter exceeded").rank(), Some(other));
        Ok(())
    });
    let mut network = Network::new();
    let guests = [network.guest(2), network.guest(2)];
    network.filter("ip daddr 192.0.2.0/24 udp length > 1500 drop");
    let job = job.on(&guests.each_ref()).spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "reading"));
    network.filter("udp dport 4791 drop");
    job.finish();
}
