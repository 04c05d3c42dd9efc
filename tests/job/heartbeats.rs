//! The cluster's own links, through outages and resets. These jobs use only barriers and the store,
//! so no transport takes part.

use std::thread;
use std::time::Duration;

use ErrorKind::*;

use crate::harness::*;

const PEER_TIMEOUT: Duration = Duration::from_secs(6);
/// After an outage of this length, TCP's back-off would last beyond the peer timeout.
const OUTAGE: Duration = Duration::from_millis(3500);

fn hosts<const N: usize>() -> (Network, [Host; N]) {
    let mut network = Network::new();
    let hosts = [(); N].map(|()| network.host(1500));
    (network, hosts)
}

/// The command that has a host apply `verdict` to all that it receives.
fn firewall(verdict: &str) -> String {
    format!(
        "nft 'table ip wall {{ chain input {{ type filter hook input priority 0; {verdict}; }}; }}'"
    )
}

const RESET: &str = "ip protocol tcp reject with tcp reset";
const NO_FIREWALL: &str = "nft flush ruleset";
const KILL_SOCKETS: &str = "ss --tcp --kill state established";

/// Keeps `fault` in force on `host` for the length of an outage.
fn outage(host: &Host, fault: &str, repair: &str) {
    host.shell(&format!("{fault}; sleep {}; {repair}", OUTAGE.as_secs_f32()));
}

/// Two ranks swap numbered values until the conductor resumes rank 0.
fn talkers() -> Job {
    Job::of(2).with_peer_timeout(PEER_TIMEOUT).define(|| {
        let world = World::join()?;
        world.barrier()?;
        let conductor = (world.rank() == 0).then(|| thread::spawn(pause));
        for round in 0.. {
            let is_last = conductor.as_ref().is_some_and(|it| it.is_finished());
            world.set_value("round", format!("{round} {is_last}"))?;
            world.barrier()?;
            let theirs = String::from_utf8(world.get_value(1 - world.rank(), "round")?).unwrap();
            assert!(theirs.starts_with(&format!("{round} ")), "{theirs} in round {round}");
            world.barrier()?;
            if is_last || theirs.ends_with("true") {
                break;
            }
            thread::sleep(Duration::from_millis(20));
        }
        world.close()
    })
}

/// Has each of `faults` disturb rank 1's host. They take seconds of waiting, so each has a job and a
/// network of its own, and all run at once.
fn survive(faults: &[fn(&Network, &Host)]) {
    if !is_isolated() {
        return;
    }
    drop(talkers());
    thread::scope(|scope| {
        for fault in faults {
            let run = move || {
                let (network, [a, b]) = hosts();
                let mut job = talkers().on(&[&a, &b]).spawn_all();
                job.expect(0, "paused");
                fault(&network, &b);
                job.resume(0);
                job.finish();
            };
            thread::Builder::new().name(test_name()).spawn_scoped(scope, run).unwrap();
        }
    });
}

#[test]
fn outages_shorter_than_the_peer_timeout_are_survived() {
    survive(&[
        |network, _| {
            network.filter("drop");
            thread::sleep(OUTAGE);
            network.filter("accept");
        },
        |_, host| outage(host, &firewall("drop"), NO_FIREWALL),
        |_, host| outage(host, &firewall("drop").replace("input", "output"), NO_FIREWALL),
        |_, host| outage(host, &firewall("reject with icmp type host-unreachable"), NO_FIREWALL),
        |_, host| outage(host, "ip link set eth0 down", "ip link set eth0 up"),
    ]);
}

#[test]
fn resets_are_survived() {
    survive(&[
        |_, host| outage(host, &firewall(RESET), NO_FIREWALL),
        |_, host| outage(host, &firewall(RESET).replace("input", "output"), NO_FIREWALL),
        |_, host| outage(host, &format!("{}; {KILL_SOCKETS}", firewall("drop")), NO_FIREWALL),
        |_, host| {
            drop(host.shell(&format!("for _ in $(seq 30); do {KILL_SOCKETS}; sleep 0.1; done")))
        },
        |_, host| {
            let flap = format!("{}; sleep 1; {NO_FIREWALL}; sleep 0.5", firewall(RESET));
            host.shell(&format!("for _ in 1 2 3; do {flap}; done"));
        },
    ]);
}

/// How many connections the ranks on `host` have.
fn connections(host: &Host) -> usize {
    host.shell("ss --no-header --tcp --numeric state established").lines().count()
}

#[test]
fn a_job_forms_although_its_connections_are_reset_meanwhile() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(3).define(|| {
        let world = World::join()?;
        world.barrier()?;
        world.close()
    });
    let (_network, [a, b]) = hosts();
    let mut job = job.on(&[&a, &b, &a]);
    (0..2).for_each(|rank| job.spawn(rank));
    // The link and its lifeline.
    eventually(|| connections(&b) == 2);
    b.shell(&format!("{}; {KILL_SOCKETS}", firewall(RESET)));
    job.spawn(2);
    b.shell(&format!("sleep 1; {NO_FIREWALL}"));
    job.finish();
}

#[test]
fn a_first_connection_that_is_refused_for_a_while_is_made_later() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(3).define(|| {
        let world = World::join()?;
        pause();
        if world.rank() == 2 {
            world.locality(1)?;
        }
        world.barrier()?;
        world.close()
    });
    let (_network, [a, b, c]) = hosts();
    let mut job = job.on(&[&a, &b, &c]).spawn_all();
    (0..3).for_each(|rank| job.expect(rank, "paused"));
    b.shell(&firewall(&format!("ip saddr {} counter {RESET}", c.address(0))));
    (0..3).for_each(|rank| job.resume(rank));
    eventually(|| !b.shell("nft list ruleset").contains("packets 0 "));
    b.shell(&format!("sleep 0.5; {NO_FIREWALL}"));
    job.finish();
}

/// The peer timeout is an hour, so only the death itself can end these waits.
#[test]
fn a_rank_that_dies_with_unread_data_on_another_host_is_not_waited_for() {
    if !is_isolated() {
        return;
    }
    let job = || {
        Job::of(3).define(|| {
            let world = World::join()?;
            let victim = given("VICTIM").parse().unwrap();
            // A lifeline takes fewer round trips than this to open.
            (0..8).try_for_each(|_| world.barrier())?;
            pause();
            // Rank 2 has had no link to rank 1.
            let error = match world.rank() {
                2 => world.locality(victim).map(drop),
                _ => world.get_value(victim, "never").map(drop),
            };
            assert_eq!(fails(error, Unavailable, "died or exited").rank(), Some(victim));
            pause();
            Ok(())
        })
    };
    drop(job());
    let (_network, all) = hosts::<3>();
    for victim in [0, 1] {
        let mut job = job().with("VICTIM", victim).on(&all.each_ref()).spawn_all();
        (0..3).for_each(|rank| job.expect(rank, "paused"));
        eventually(|| all.each_ref().map(connections) == [4, 2, 2]);
        job.signal(victim, Signal::STOP);
        let sockets = || all[victim].shell("ss --no-header --tcp --numeric state established");
        eventually(|| sockets().lines().any(|line| !line.starts_with("0 ")));
        job.kill(victim);
        let survivors = [1 - victim, 2];
        for rank in survivors {
            job.resume(rank);
            job.expect(rank, "paused");
        }
        survivors.into_iter().for_each(|rank| job.resume(rank));
        job.finish();
    }
}

#[test]
fn a_rank_that_leaves_during_an_outage_is_known_to_have_left() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| {
        let world = World::join()?;
        world.barrier()?;
        pause();
        if world.rank() == 1 {
            fails(world.get_value(0, "never"), Unavailable, "rank 0 has left the job");
        }
        world.close()
    });
    let (_network, [a, b]) = hosts();
    let mut job = job.on(&[&a, &b]).spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    b.shell(&firewall(RESET));
    (0..2).for_each(|rank| job.resume(rank));
    b.shell(&format!("sleep 1.5; {NO_FIREWALL}"));
    job.finish();
}

#[test]
fn closing_during_an_outage_keeps_to_its_timeout() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).define(|| {
        let world = World::join()?;
        world.barrier()?;
        pause();
        let _ = world.with_timeout(Duration::from_millis(300)).close();
        Ok(())
    });
    let (network, [a, b]) = hosts();
    let mut job = job.on(&[&a, &b]).spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    network.filter("drop");
    (0..2).for_each(|rank| job.resume(rank));
    job.finish();
}
