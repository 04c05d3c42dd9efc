//! Ranks on separate hosts, joined by two rails, each with a software device. With no memory to
//! share, `auto` picks `verbs`.

use std::time::Duration;
use std::{fs, thread};

use ErrorKind::*;

use crate::harness::*;
use crate::outages::{Busy, State, cut_data, keep_busy};

/// Two hosts, and a job whose ranks are on them, with these flags for their devices.
fn on_two_hosts(job: Job, flags: &[&str]) -> (Job, Network, [Host; 2]) {
    let mut network = Network::new();
    let hosts = [network.host_on_both_rails(9000), network.host_on_both_rails(9000)];
    (job.on(&hosts.each_ref()).on_software_device(flags), network, hosts)
}

/// Such a job that keeps busy, once all its rails work.
fn start_busy(flags: &[&str], rails: usize) -> Option<(Busy, Network, [Host; 2])> {
    let job = is_isolated().then(|| Job::of(2).with("TENSORLANE_LINK_TIMEOUT", "2s"))?;
    let (job, network, hosts) = on_two_hosts(job.define(|| keep_busy(World::join()?)), flags);
    let mut busy = Busy::start(job);
    busy.until(|state| working_rails(state) == rails);
    Some((busy, network, hosts))
}

fn working_rails(state: &State) -> usize {
    if state.transport == "verbs" { state.reason.matches(", MTU ").count() } else { 0 }
}

/// Fallbacks, upgrades and reconnections, and then the rails that have failed and come back.
fn changes(state: &State) -> [u64; 5] {
    ["fallbacks", "upgrades", "reconnections", "verbs.rail_failures", "verbs.rail_recoveries"]
        .map(|name| state.counters[name])
}

/// The bytes that an interface of this host has received.
fn received(interface: &str) -> usize {
    let table = fs::read_to_string("/proc/net/dev").unwrap();
    let (_, figures) = table.split_once(&format!("{interface}:")).unwrap();
    figures.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn reads_are_striped_over_rails_and_their_queue_pairs() {
    const LEN: usize = 16 * MIB;
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).with("TENSORLANE_RDMA_QUEUE_PAIRS", 2).define(|| {
        // F5: one end of the second rail has ordinary frames.
        if given("TENSORLANE_RANK") == "1" {
            shell("ip link set eth1 mtu 1500");
        }
        let world = World::join()?;
        let me = world.rank();
        let other = 1 - world.rank();
        let far = other + 1;
        let rails = format!(
            "softroce0:1 to RoCE v2 192.0.2.{far}, MTU 4096, 2 queue pairs; \
             softroce1:1 to RoCE v2 198.51.100.{far}, MTU 1024, 2 queue pairs"
        );
        eventually(|| !world.route(other).unwrap().reason.contains("being tried"));
        let route = world.route(other)?;
        assert!(route.transport == Transport::Verbs && route.reason.ends_with(&rails), "{route:?}");
        world.publish("x", pattern(&world, me as u64, LEN))?;
        signal(&world, other);
        await_signal(&world, other);
        assert_pattern(&world.fetch(other, "x")?, other as u64, LEN);
        for interface in ["eth0", "eth1"] {
            assert!(received(interface) > LEN / 8, "{interface} was hardly used");
        }
        signal(&world, other);
        await_signal(&world, other);
        world.close()?;
        assert_eq!(crate::verbs::queue_pairs(), 0);
        Ok(())
    });
    let (job, _network, _hosts) = on_two_hosts(job, &["--devices=2"]);
    job.spawn_all().finish();
}

#[test]
fn a_port_that_flaps_gives_up_its_traffic_and_takes_it_back() {
    let Some((mut busy, _network, hosts)) = start_busy(&["--devices=2"], 2) else { return };
    hosts[1].shell("ip link set eth1 down");
    busy.until(|state| working_rails(state) == 1);
    hosts[1].shell("ip link set eth1 up");
    let states = busy.until(|state| working_rails(state) == 2);
    assert_eq!(states.each_ref().map(changes), [[0, 0, 0, 1, 1]; 2]);
    busy.assert_warnings(&["the port went down", "softroce1:1 to RoCE v2 198.51.100."]);
    busy.finish();
}

/// The first rail has the cluster's link too, so the ranks can tell each other nothing by that.
#[test]
fn messages_move_to_another_rail_whichever_goes_silent() {
    let flags = ["--devices=2", "--no-srq"];
    let Some((mut busy, network, _hosts)) = start_busy(&flags, 2) else { return };
    for subnet in ["192.0.2.0/24", "198.51.100.0/24"] {
        network.filter(&format!("ip daddr {subnet} drop"));
        busy.until(|state| working_rails(state) == 1);
        network.filter("");
        busy.until(|state| working_rails(state) == 2);
    }
    assert_eq!(busy.states().each_ref().map(changes), [[0, 0, 0, 2, 2]; 2]);
    busy.finish();
}

#[test]
fn with_no_rail_left_a_pair_goes_on_over_tcp_and_returns() {
    let Some((mut busy, network, _hosts)) = start_busy(&[], 1) else { return };
    network.filter("ip protocol udp drop");
    let states = busy.until(|state| state.transport == "tcp");
    assert!(states.iter().all(|it| it.reason.contains("not verbs, because")), "{states:#?}");
    network.filter("");
    let states = busy.until(|state| working_rails(state) == 1);
    assert_eq!(states.each_ref().map(changes), [[1, 1, 0, 1, 0]; 2]);
    busy.assert_warnings(&["no other is working", "going on by tcp", "going on by verbs"]);
    busy.finish();
}

#[test]
fn a_pair_that_could_only_start_on_tcp_says_so_and_moves_to_verbs() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).with("TENSORLANE_LINK_TIMEOUT", "1s");
    let (job, network, _hosts) = on_two_hosts(job.define(|| keep_busy(World::join()?)), &[]);
    network.filter("ip protocol udp drop");
    let mut busy = Busy::start(job);
    assert!(busy.states().iter().all(|state| state.transport == "tcp"));
    network.filter("");
    busy.until(|state| working_rails(state) == 1);
    busy.assert_warnings(&["though both ends have an RDMA device", "going on by verbs"]);
    busy.finish();
}

#[test]
fn a_pair_whose_ports_are_down_when_it_joins_moves_to_verbs() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| keep_busy(World::join()?));
    let (job, _network, hosts) = on_two_hosts(job, &["--address=eth1"]);
    hosts[1].shell("ip link set eth1 down");
    let mut busy = Busy::start(job);
    assert!(busy.states().iter().all(|state| state.transport == "tcp"));
    hosts[1].shell("ip link set eth1 up");
    busy.until(|state| working_rails(state) == 1);
    busy.finish();
}

/// One try takes longer than the pair's whole patience.
#[test]
fn a_slow_try_of_verbs_does_not_keep_a_pair_from_tcp_after_an_outage() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).with_peer_timeout(seconds(5)).with("TENSORLANE_LINK_TIMEOUT", "200ms");
    let flags = ["--rtr-fail=100%", "--rtr-delay=6s"];
    let (job, network, _hosts) = on_two_hosts(job.define(|| keep_busy(World::join()?)), &flags);
    let mut busy = Busy::start(job);
    cut_data(&network);
    thread::sleep(seconds(3));
    network.filter("");
    assert!(busy.states().iter().all(|state| state.transport == "tcp"));
    busy.finish();
}

#[test]
fn set_up_is_tried_again_and_holds_up_no_other_call() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| {
        let world = World::join()?;
        let other = 1 - world.rank();
        let arriving = world.start_recv(other, "x")?;
        // Each of these needs the lock. Under it, a transition would leave time for only a few.
        let mut calls = 0;
        while world.counters()["verbs.reads"] == 0 {
            thread::sleep(Duration::from_millis(10));
            calls += 1;
        }
        assert!(calls > 50, "{calls}");
        world.send(other, "x", pattern(&world, 0, MIB))?;
        assert_pattern(&arriving.wait()?, 0, MIB);
        assert_eq!(world.route(other)?.transport, Transport::Verbs);
        assert_eq!(world.counters()["fallbacks"], 0);
        world.close()
    });
    let job = job.with("TENSORLANE_LINK_TIMEOUT", "1min");
    let (job, _network, _hosts) = on_two_hosts(job, &["--rtr-fail=1", "--rtr-delay=1s"]);
    job.spawn_all().finish();
}

#[test]
fn a_pair_follows_a_change_of_address() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).over(Transport::Verbs).define(|| keep_busy(World::join()?));
    let flags = ["--address=127.0.0.1", "--change-gid=2s=127.0.0.9"];
    let mut busy = Busy::start(job.on_software_device(&flags));
    busy.until(|state| state.reason.contains("to RoCE v2 127.0.0.9, MTU"));
    busy.finish();
}

#[test]
fn a_rail_that_drops_long_packets_is_left_out_and_a_fabric_that_stays_dead_is_an_error() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).over(Transport::Verbs).with_peer_timeout(seconds(3)).define(|| {
        let world = World::join()?;
        let other = 1 - world.rank();
        let reason = || world.route(other).unwrap().reason;
        eventually(|| reason().contains("left out"));
        for words in ["softroce1:1 to RoCE v2 198.51.100.", "from softroce0:1", "RDMA_MTU"] {
            assert!(reason().contains(words), "{words:?} is not in {}", reason());
        }
        world.publish("x", pattern(&world, 0, MIB))?;
        signal(&world, other);
        await_signal(&world, other);
        let published = world.open(other, "x")?;
        assert_pattern(&published.read()?, 0, MIB);
        say("reading");
        let failed = std::iter::repeat(()).try_for_each(|()| published.read().map(drop));
        assert_eq!(fails(failed, Unavailable, "retry counter exceeded").rank(), Some(other));
        world.withdraw("x")?;
        eventually(|| world.memory_usage().in_use == 0 && crate::verbs::queue_pairs() == 0);
        Ok(())
    });
    let (job, network, _hosts) = on_two_hosts(job, &["--devices=2"]);
    network.filter("ip daddr 192.0.2.0/24 udp length > 1500 drop");
    let job = job.spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "reading"));
    network.filter("ip protocol udp drop");
    job.finish();
}
