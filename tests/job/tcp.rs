//! What is particular to `tcp`. The rest of the suite runs over it too.

use crate::harness::*;
use crate::joining::use_up_descriptors;

/// Only the large answer fills whole packets, and those are dropped until the small ones are done.
#[test]
fn small_tensors_pass_a_large_read_that_is_stuck() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).over(Transport::Tcp).define(|| {
        let world = World::join()?;
        world.route(1 - world.rank())?;
        pause();
        let large = match world.rank() {
            0 => world.send(1, "large", pattern(&world, 7, 32 * MIB)).map(|()| None)?,
            _ => Some(world.start_recv(0, "large")?),
        };
        (0..100).for_each(|_| exchange(&world, &[8, 1000, 5000]));
        assert!(large.as_ref().is_none_or(|large| !large.is_ready()));
        pause();
        large
            .into_iter()
            .try_for_each(|it| it.wait().map(|it| assert_pattern(&it, 7, 32 * MIB)))?;
        world.close()
    });
    let mut network = Network::new();
    let hosts = [network.host(9000), network.host(9000)];
    let mut job = job.on(&hosts.each_ref()).spawn_all();
    for rules in ["ip length > 8000 drop", "counter"] {
        (0..2).for_each(|rank| job.expect(rank, "paused"));
        network.filter(rules);
        (0..2).for_each(|rank| job.resume(rank));
    }
    job.finish();
}

#[test]
fn a_middling_tensor_needs_no_round_trip_and_a_large_one_is_read() {
    Job::of(2).over(Transport::Tcp).run(|world| {
        let counted = |len| {
            let before = world.counters();
            exchange(&world, &[len]);
            ["tcp.enclosures", "tcp.reads"].map(|name| world.counters()[name] - before[name])
        };
        // The first offer from a chunk waits for the chunk to be exposed, and then goes bare.
        exchange(&world, &[16 << 10]);
        assert_eq!([counted(8), counted(16 << 10), counted(MIB)], [[0, 0], [1, 0], [0, 1]]);
        world.close()
    });
}

/// One descriptor is enough for the lower rank to listen, or for the higher one to dial one stream.
#[test]
fn a_rank_with_no_descriptor_for_a_stream_names_its_own_limit() {
    let job = || {
        Job::of(2).over(Transport::Tcp).define(|| {
            let world = World::join()?;
            let is_short = given("SHORT") == world.rank().to_string();
            let mut all = if is_short { use_up_descriptors() } else { Vec::new() };
            all.pop();
            world.barrier()?;
            let error = world.route(1 - world.rank()).unwrap_err();
            assert!(!is_short || error.to_string().contains("ulimit -n"), "{error}");
            world.barrier()
        })
    };
    (0..2).for_each(|short| job().with("SHORT", short).spawn_all().finish());
}

/// Each new connection works until the read begins, so only the lack of headway can end this.
#[test]
fn a_switch_that_drops_long_packets_for_good_is_an_error_with_the_remedy() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).over(Transport::Tcp).with_peer_timeout(seconds(2));
    let job = job.with("TENSORLANE_LINK_TIMEOUT", "300ms").define(|| {
        let world = World::join()?;
        if world.rank() == 0 {
            world.send(1, "x", pattern(&world, 0, MIB))?;
        }
        fails(world.recv(1 - world.rank(), "x"), ErrorKind::Unavailable, "the network and its MTU");
        let _ = world.close();
        Ok(())
    });
    let mut network = Network::new();
    let hosts = [network.host(9000), network.host(9000)];
    network.filter("ip length > 1500 drop");
    job.on(&hosts.each_ref()).spawn_all().finish();
}
