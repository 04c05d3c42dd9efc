//! Ranks on hosts with no RDMA device, which are network namespaces joined by a bridge.

use std::time::Duration;

use ErrorKind::*;

use crate::collectives::run_cases;
use crate::harness::*;

const LENS: [usize; 6] = [0, 8, 3000, 4097, 100_000, 3 * MIB + 1];

/// Makes a test of each transport from each function.
macro_rules! over_both {
    ($($case:ident)+) => {
        $(mod $case {
            use super::*;
            #[test] fn by_tcp() { if is_isolated() { $case(Transport::Tcp) } }
            #[test] fn by_soft_roce() { if is_isolated() { $case(Transport::SoftRoce) } }
        })+
    };
}

over_both! {
    tensors_cross_over_ipv6
    with_2_percent_loss_64_mib_arrive_whole
    seven_senders_into_one_all_arrive
    a_read_completes_while_its_owner_makes_no_call
    a_partition_names_the_peer_and_others_go_on
    a_firewall_that_spares_only_the_heartbeats_is_an_error_too
    a_job_keeps_to_a_small_range_of_ports_that_a_firewall_lets_through
    a_data_connection_that_is_dropped_names_the_ports_and_the_firewall
}

fn hosts<const N: usize>() -> (Network, [Host; N]) {
    let mut network = Network::new();
    let hosts = [(); N].map(|()| network.host(9000));
    (network, hosts)
}

/// Ranks 0 and 1 are on one host, and 2 and 3 on another.
fn two_by_two() -> Job {
    Job::of(4).define(|| {
        let world = World::join()?;
        for other in (0..4).filter(|&rank| rank != world.rank()) {
            let route = world.route(other)?;
            let is_near = other / 2 == world.rank() / 2;
            assert_eq!(route.transport, if is_near { Transport::Shm } else { Transport::Tcp });
            let reasons = ["not shm, because", "not verbs, because", "from 192.0.2."];
            assert!(is_near || reasons.iter().all(|it| route.reason.contains(it)), "{route:?}");
        }
        exchange(&world, &LENS);
        world.close()
    })
}

#[test]
fn auto_is_shm_within_a_host_and_tcp_between() {
    if is_isolated() {
        let job = two_by_two();
        let (_network, [a, b]) = hosts();
        job.on(&[&a, &a, &b, &b]).spawn_all().finish();
    }
}

/// Past 16 members the opening takes two rounds.
#[test]
fn collectives_are_right_on_hosts_with_uneven_numbers_of_ranks() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(18).alone().define(|| {
        let world = World::join()?;
        for size in [6, 18].into_iter().filter(|&size| world.rank() < size) {
            run_cases(&world, &world.group(&size.to_string(), 0..size)?, size as u64);
        }
        world.barrier()
    });
    let (_network, hosts) = hosts::<3>();
    job.on(&[0, 1, 2, 0, 1, 0].map(|host| &hosts[host]).repeat(3)).spawn_all().finish();
}

/// F13. Debian has a host resolve its own name to 127.0.1.1.
#[test]
fn a_host_name_that_is_loopback_at_home_is_not_advertised() {
    if !is_isolated() {
        return;
    }
    let job = two_by_two();
    let (_network, [a, b]) = hosts();
    let mut job = job.on(&[&a, &a, &b, &b]);
    let folder = tempfile::tempdir().unwrap();
    for (rank, ip) in ["127.0.1.1", "127.0.1.1", "192.0.2.1", "192.0.2.1"].iter().enumerate() {
        let names = folder.path().join(rank.to_string());
        std::fs::write(&names, format!("{ip} head\n")).unwrap();
        let script = r#"mount --bind "$0" /etc/hosts && TENSORLANE_ADDR=head:7000 exec "$@""#;
        job = job.wrap(rank, &["unshare", "--mount", "sh", "-c", script, names.to_str().unwrap()]);
    }
    job.spawn_all().finish();
}

fn tensors_cross_over_ipv6(transport: Transport) {
    let job = Job::of(2).over(transport).define(|| {
        let world = World::join()?;
        assert!(world.route(1 - world.rank())?.reason.contains("2001:db8::"));
        exchange(&world, &LENS);
        world.close()
    });
    let (_network, [a, b]) = hosts();
    job.on(&[&a, &b]).at(a.ipv6_address()).spawn_all().finish();
}

fn with_2_percent_loss_64_mib_arrive_whole(transport: Transport) {
    let job = Job::of(2).over(transport).define(|| {
        let world = World::join()?;
        exchange(&world, &[64 * MIB, 8, 5000]);
        world.close()
    });
    let (network, [a, b]) = hosts();
    network.filter("numgen random mod 100 < 2 counter drop");
    job.on(&[&a, &b]).spawn_all().finish();
    let rules = network.shell("nft list ruleset");
    let lost: usize =
        rules.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!(lost > 200, "only {lost} packets were lost");
}

fn seven_senders_into_one_all_arrive(transport: Transport) {
    const LEN: usize = 16 * MIB;
    let job = Job::of(8).over(transport).alone().define(|| {
        let world = World::join()?;
        if world.rank() != 0 {
            world.send(0, "x", pattern(&world, world.rank() as u64, LEN))?;
            return world.close();
        }
        let all = (1..8).map(|rank| world.start_recv(rank, "x")).collect::<Result<Vec<_>>>()?;
        for (rank, receiving) in (1..).zip(all) {
            assert_pattern(&receiving.wait()?, rank, LEN);
        }
        // A sender that has lost its core is asked again, so a few may come twice.
        let overflows = shell("awk '/^Udp: [0-9]/ { print $6 }' /proc/net/snmp");
        let overflows: usize = overflows.trim().parse().unwrap();
        assert!(overflows < 7 * LEN / 4096 / 10, "{overflows} packets found the socket full");
        world.close()
    });
    let (_network, all) = hosts::<8>();
    job.on(&all.each_ref()).spawn_all().finish();
}

fn a_read_completes_while_its_owner_makes_no_call(transport: Transport) {
    let job = Job::of(2).over(transport).define(|| {
        let world = World::join()?;
        if world.rank() == 0 {
            world.send(1, "sent", pattern(&world, 1, 8 * MIB))?;
            world.publish("published", pattern(&world, 2, 8 * MIB))?;
            pause();
        } else {
            pause();
            assert_pattern(&world.recv(0, "sent")?, 1, 8 * MIB);
            assert_pattern(&world.fetch(0, "published")?, 2, 8 * MIB);
        }
        Ok(())
    });
    let (_network, [a, b]) = hosts();
    let mut job = job.on(&[&a, &b]).spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    for rank in [1, 0] {
        job.resume(rank);
        job.join(rank);
    }
}

/// Rank 2 is cut off by `rule` while it and rank 0 read from each other.
fn cut_off(transport: Transport, rule: &str, len: usize) {
    let job = Job::of(3).over(transport).with_peer_timeout(Duration::from_secs(2)).alone();
    let job = job.define(|| {
        let world = World::join()?;
        if world.rank() == 1 {
            return world.send(0, "echo", world.recv(0, "after")?);
        }
        let other = 2 - world.rank();
        world.publish("x", pattern(&world, 0, len))?;
        signal(&world, other);
        await_signal(&world, other);
        let published = world.open(other, "x")?;
        say("reading");
        let read = || published.read().map(|it| assert_pattern(&it, 0, len));
        let failed = std::iter::repeat(()).try_for_each(|()| read());
        assert_eq!(fails(failed, Unavailable, &format!("rank {other}")).rank(), Some(other));
        world.withdraw("x")?;
        eventually(|| world.memory_usage().in_use == 0);
        if world.rank() == 0 {
            world.send(1, "after", pattern(&world, 3, MIB))?;
            assert_pattern(&world.recv(1, "echo")?, 3, MIB);
        }
        Ok(())
    });
    let (network, all) = hosts::<3>();
    let job = job.on(&all.each_ref()).spawn_all();
    [0, 2].into_iter().for_each(|rank| job.expect(rank, "reading"));
    network.filter(&format!("{rule}; ip saddr 192.0.2.3 drop; ip daddr 192.0.2.3 drop"));
    job.finish();
}

fn a_partition_names_the_peer_and_others_go_on(transport: Transport) {
    cut_off(transport, "counter", 4 * MIB);
}

fn a_firewall_that_spares_only_the_heartbeats_is_an_error_too(transport: Transport) {
    let spared = format!("tcp sport {ROOT_PORT} accept; tcp dport {ROOT_PORT} accept");
    cut_off(transport, &spared, 60_000);
}

const PORTS: &str = "TENSORLANE_PORTS";
const NEW_TCP: &str = "tcp flags & (syn | ack) == syn";

/// Three ranks on each host all talk to each other, with two ports each and one for rank 0's address.
fn a_job_keeps_to_a_small_range_of_ports_that_a_firewall_lets_through(transport: Transport) {
    let job = Job::of(6).over(transport).with(PORTS, "7000-7006").define(|| {
        let world = World::join()?;
        exchange(&world, &[8, 100_000]);
        world.close()
    });
    let (network, [a, b]) = hosts();
    network.filter(&format!("{NEW_TCP} tcp dport != 7000-7006 drop; udp dport != 7000-7006 drop"));
    job.on(&[&a, &b].repeat(3)).spawn_all().finish();
}

fn a_data_connection_that_is_dropped_names_the_ports_and_the_firewall(transport: Transport) {
    let job = Job::of(2).over(transport).with_peer_timeout(Duration::from_secs(2)).alone();
    let job = job.define(|| {
        let world = World::join()?;
        let error = fails(world.route(1 - world.rank()), Unavailable, PORTS);
        assert!(error.to_string().contains("firewall"), "{error}");
        world.barrier()
    });
    let (network, [a, b]) = hosts();
    network.filter(&format!("{NEW_TCP} tcp dport != {ROOT_PORT} drop; ip protocol udp drop"));
    job.on(&[&a, &b]).spawn_all().finish();
}

#[test]
fn a_link_that_is_refused_or_dropped_names_both_addresses_the_ports_and_the_firewall() {
    if !is_isolated() {
        return;
    }
    let job = || {
        let job = Job::of(3).with_peer_timeout(Duration::from_secs(2)).alone();
        job.with(PORTS, "7001-7009").define(|| {
            match World::join() {
                Ok(world) if world.rank() == 2 => say(world.route(1).unwrap_err()),
                Ok(_world) => pause(),
                Err(error) => say(error),
            }
            Ok(())
        })
    };
    drop(job());
    let (_network, [a, b, c]) = hosts();
    for (host, verdict, port) in [
        (&b, "reject with tcp reset", "7001-7009"),
        (&b, "drop", "7001-7009"),
        (&a, "reject with tcp reset", "7000"),
        (&a, "drop", "7000"),
    ] {
        let chain = "chain input { type filter hook input priority 0";
        host.shell(&format!("nft 'table ip wall {{ {chain}; tcp dport {port} {verdict}; }}; }}'"));
        let timeout = if port == "7000" { "1s" } else { "1h" };
        let job = job().with("TENSORLANE_JOIN_TIMEOUT", timeout).on(&[&a, &b, &c]).spawn_all();
        let said = job.hear(2);
        let words = [&host.address(0).to_string(), "192.0.2.3", "firewall", "7001-7009", PORTS];
        assert!(words.iter().all(|it| said.contains(it)), "{said}");
        host.shell("nft flush ruleset");
    }
}
