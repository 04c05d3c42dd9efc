//! Ranks on separate hosts, joined by two rails, each with a software device. With no memory to
//! share, `auto` picks `verbs`.

use std::{env, fs, thread};

use ErrorKind::*;

use crate::harness::*;

/// Two hosts, and a job whose ranks are on them.
fn on_two_hosts(network: &mut Network, job: Job) -> (Job, [Host; 2]) {
    let hosts = [network.host_on_both_rails(9000), network.host_on_both_rails(9000)];
    let program = env::current_exe().unwrap();
    let built = |name| program.with_file_name(name).display().to_string();
    let command = built("../tensorlane");
    let library = built("libtensorlane_soft_verbs.so");
    let words = [&command, "soft-roce", "--devices=2", "--library", &library, "--"];
    (job.on(&hosts.each_ref()).wrap(0, &words).wrap(1, &words), hosts)
}

/// The bytes that an interface of this host has received.
fn received(interface: &str) -> usize {
    let table = fs::read_to_string("/proc/net/dev").unwrap();
    let (_, figures) = table.split_once(&format!("{interface}:")).unwrap();
    figures.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn reads_are_striped_over_rails_until_a_port_goes_down() {
    const LEN: usize = 16 * MIB;
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| {
        // F5: one end of the second rail has ordinary frames.
        if given("TENSORLANE_RANK") == "1" {
            shell("ip link set eth1 mtu 1500");
        }
        let world = World::join()?;
        let me = world.rank();
        let other = 1 - world.rank();
        let far = other + 1;
        let rails = format!(
            "softroce0:1 to RoCE v2 192.0.2.{far}, MTU 4096; \
             softroce1:1 to RoCE v2 198.51.100.{far}, MTU 1024"
        );
        eventually(|| !world.route(other).unwrap().reason.contains("being tried"));
        let route = world.route(other)?;
        assert!(route.transport == Transport::Verbs && route.reason.ends_with(&rails), "{route:?}");
        world.publish("x", pattern(&world, me as u64, LEN))?;
        signal(&world, other);
        await_signal(&world, other);
        let published = world.open(other, "x")?;
        assert_pattern(&published.read()?, other as u64, LEN);
        for interface in ["eth0", "eth1"] {
            assert!(received(interface) > LEN / 8, "{interface} was hardly used");
        }
        signal(&world, other);
        await_signal(&world, other);

        let cut = (me == 0).then(|| thread::spawn(|| shell("ip link set eth1 down")));
        let read = || published.read().map(|it| assert_pattern(&it, other as u64, LEN));
        let error =
            fails(std::iter::repeat(()).try_for_each(|()| read()), Unavailable, "softroce1:1");
        assert!(error.to_string().contains("the port went down"), "{error}");
        assert_eq!(error.rank(), Some(other));
        cut.map(thread::JoinHandle::join);
        world.withdraw("x")?;
        eventually(|| world.memory_usage().in_use == 0 && crate::verbs::queue_pairs() == 0);
        Ok(())
    });
    let mut network = Network::new();
    let (job, _hosts) = on_two_hosts(&mut network, job);
    job.spawn_all().finish();
}

#[test]
fn a_rail_that_drops_long_packets_is_left_out_and_one_that_dies_in_use_is_an_error() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| {
        let world = World::join()?;
        let other = 1 - world.rank();
        let reason = world.route(other)?.reason;
        for words in
            ["softroce1:1 to RoCE v2 198.51.100.", "left out: from softroce0:1", "RDMA_MTU"]
        {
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
    let (job, _hosts) = on_two_hosts(&mut network, job);
    network.filter("ip daddr 192.0.2.0/24 udp length > 1500 drop");
    let job = job.spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "reading"));
    network.filter("udp dport 4791 drop");
    job.finish();
}
