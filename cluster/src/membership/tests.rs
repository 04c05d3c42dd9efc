use std::net::IpAddr;
use std::time::Duration;

use tensorlane_base::{ErrorKind, Result, error};

use super::roster::rosters;
use super::simulator::{Job, Path, SECOND, settings};
use super::{End, Event};
use crate::frame::{HostInfo, Member, Roster};

const MILLISECOND: Duration = Duration::from_millis(1);

/// One process for each (rank, size), each on a host of its own.
fn claim(claims: &[(usize, usize)]) -> Job {
    let mut job = Job::new(settings(30 * SECOND));
    for (host, &(rank, size)) in claims.iter().enumerate() {
        job.spawn(rank, size, host);
        job.pass(SECOND / 10);
    }
    job
}

fn formed(hosts: &[usize]) -> Job {
    let mut job = Job::on(hosts, 30 * SECOND);
    job.pass(SECOND);
    assert!(job.processes.iter().all(|it| matches!(it.joined, Some(Ok(_)))));
    job
}

fn join_errors(job: &Job) -> Vec<String> {
    job.processes.iter().map(|it| it.joined.clone().unwrap().unwrap_err().to_string()).collect()
}

/// The error for the loss of `lost`, which must be the last event of `rank`.
#[track_caller]
fn loss(job: &Job, rank: usize, lost: usize) -> String {
    match job.processes[rank].events.last() {
        Some(Event::Down(it, error)) if *it == lost => error.to_string(),
        last => panic!("rank {rank} ends with {last:?}"),
    }
}

#[test]
fn ranks_that_dial_each_other_at_once_keep_their_order_and_one_link() {
    let mut job = formed(&[0, 0, 0]);
    job.send(1, 2, vec![1]);
    job.send(2, 1, vec![1]);
    job.pass(SECOND);
    job.send(1, 2, vec![2]);
    job.pass(100 * SECOND);
    assert_eq!(job.processes[2].events, [Event::Message(1, vec![1]), Event::Message(1, vec![2])]);
    assert_eq!(job.processes[1].events, [Event::Message(2, vec![1])]);
    assert!(job.processes.iter().all(|it| it.reconnections == 0));
    assert!((0..3).all(|rank| job.descriptors(rank) == 2));
}

#[test]
fn a_rank_learns_of_its_own_hosts_ranks_and_no_others() {
    let job = formed(&[0, 1, 0]);
    let neighbours =
        |it: Option<Result<Roster>>| it.unwrap().unwrap().neighbours[&Default::default()].clone();
    let all = job.processes.into_iter().map(|it| neighbours(it.joined));
    assert!(all.eq([vec![0, 2], vec![1], vec![0, 2]]));
}

#[test]
fn silence_is_noticed_within_the_timeout_by_those_who_watch() {
    for phase in 0..10 {
        let mut job = formed(&[0, 1, 2, 3]);
        job.pass(phase * 50 * MILLISECOND);
        job.processes[3].is_stopped = true;
        job.send(1, 3, Vec::new());
        job.pass(29 * SECOND);
        assert!(job.processes.iter().all(|it| it.events.is_empty()));
        job.pass(SECOND);
        assert!(loss(&job, 0, 3).starts_with("rank 3 was silent for 30s"));
        assert!(loss(&job, 1, 3).contains("firewall"));
        assert!(job.processes[2].events.is_empty());
    }
}

#[test]
fn a_stopped_rank_is_dialled_only_a_few_times_and_keeps_its_link() {
    let mut job = Job::on(&[0, 1], 3600 * SECOND);
    job.pass(SECOND);
    job.processes[0].is_stopped = true;
    job.send(1, 0, vec![1]);
    job.pass(1000 * SECOND);
    assert!(job.backlog(0) <= 7 && job.descriptors(1) <= 4, "{}", job.backlog(0));
    job.processes[0].is_stopped = false;
    job.pass(SECOND);
    assert_eq!(job.processes[0].events, [Event::Message(1, vec![1])]);
    assert!((0..2).all(|rank| job.descriptors(rank) == 2));
    assert!(job.processes.iter().all(|it| it.reconnections == 0));
}

#[test]
fn a_job_that_is_stopped_as_a_whole_goes_on() {
    let mut job = formed(&[0, 1, 1]);
    for is_stopped in [true, false] {
        job.processes.iter_mut().for_each(|it| it.is_stopped = is_stopped);
        job.pass(100 * SECOND);
    }
    assert!(job.processes.iter().all(|it| it.events.is_empty() && it.reconnections == 0));
}

#[test]
fn a_death_is_reported_at_once_even_with_unread_data() {
    for (hosts, victim) in [[0, 0], [0, 1]].into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let mut job = formed(&hosts);
        job.processes[victim].is_stopped = true;
        job.pass(5 * SECOND);
        job.kill(victim);
        job.pass(SECOND / 2);
        assert!(loss(&job, 1 - victim, victim).contains("died or exited"));
    }
}

#[test]
fn a_rank_that_died_before_it_was_first_dialled_is_reported_at_once() {
    for victims in [&[2][..], &[0, 2]] {
        let mut job = formed(&[0, 1, 2]);
        victims.iter().for_each(|&it| job.kill(it));
        job.pass(SECOND);
        job.send(1, 2, Vec::new());
        job.pass(SECOND / 2);
        assert!(loss(&job, 1, 2).contains("died or exited"));
    }
}

#[test]
fn a_reset_is_counted_once_at_each_end() {
    let mut job = formed(&[0, 1]);
    job.reset_sockets(0);
    job.pass(10 * SECOND);
    assert!(job.processes.iter().all(|it| it.events.is_empty() && it.reconnections == 1));
}

#[test]
fn leaving_does_not_wait_for_a_stopped_rank_which_gets_the_last_messages_later() {
    let mut job = formed(&[0, 1, 2]);
    job.processes[0].is_stopped = true;
    job.processes[2].is_stopped = true;
    job.send(1, 0, vec![1]);
    job.send(1, 2, vec![1]);
    job.processes[1].membership.leave(None);
    job.pass(2 * SECOND);
    assert!(job.processes[1].has_exited);
    job.processes[0].is_stopped = false;
    job.pass(SECOND);
    assert_eq!(job.processes[0].events[0], Event::Message(1, vec![1]));
    assert_eq!(loss(&job, 0, 1), "rank 1 has left the job");
}

#[test]
fn what_is_kept_for_a_peer_is_bounded() {
    let mut job = formed(&[0, 1]);
    for _ in 0..100 {
        job.send(0, 1, vec![0; 1 << 20]);
        job.pass(20 * MILLISECOND);
    }
    assert_eq!(std::mem::take(&mut job.processes[1].events).len(), 100);
    job.cut(0, 1, Path::Drop);
    (0..63).for_each(|_| job.send(0, 1, vec![0; 1 << 20]));
    assert!(job.processes[0].events.is_empty());
    job.send(0, 1, vec![0; 1 << 20]);
    assert!(loss(&job, 0, 1).contains("has not acknowledged 64 MiB"));
}

#[test]
fn everyone_learns_who_is_missing() {
    let mut job = claim(&[(0, 4), (2, 4)]);
    job.pass(121 * SECOND);
    assert!(join_errors(&job).iter().all(|it| it.starts_with("rank 1, rank 3 did not join")));
}

#[test]
fn ranks_that_disagree_all_fail() {
    let twice = join_errors(&claim(&[(0, 3), (1, 3), (1, 3)]));
    assert!(twice.iter().all(|it| it.ends_with("two processes claim to be rank 1")), "{twice:?}");
    let sizes = join_errors(&claim(&[(0, 2), (1, 3)]));
    assert!(sizes.iter().all(|it| it.ends_with("is 2 on rank 0 and 3 on rank 1")), "{sizes:?}");
}

#[test]
fn one_that_comes_after_the_job_has_formed_is_told_why_and_does_no_harm() {
    for (late, words) in [((1, 2), "two processes claim"), ((2, 3), "with 2 ranks, but")] {
        let mut job = claim(&[(0, 2), (1, 2), late]);
        job.pass(2 * SECOND);
        let error = job.processes[2].joined.clone().unwrap().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert!(job.processes.iter().all(|it| it.events.is_empty()));
    }
}

#[test]
fn a_caller_from_another_incarnation_is_turned_away() {
    let mut job = formed(&[0, 1, 2]);
    job.kill(2);
    job.cut(3, 0, Path::Drop);
    job.spawn(2, 3, 3);
    job.processes[3].address = job.processes[2].address;
    job.send(1, 2, Vec::new());
    job.pass(SECOND);
    assert!(loss(&job, 1, 2).contains("another incarnation"));
    assert!(job.processes[3].events.is_empty());
}

#[test]
fn a_rank_that_is_out_of_descriptors_blames_itself_and_tells_its_peer_why() {
    let mut job = formed(&[0, 1, 2, 3]);
    job.processes[1].shortage = Some(error!(ResourceExhausted, "the limit is 9"));
    for (from, to) in [(1, 2), (2, 1), (3, 1)] {
        job.send(from, to, Vec::new());
    }
    job.pass(SECOND);
    for (rank, count) in [(1, 2), (2, 1), (3, 1)] {
        assert_eq!(job.processes[rank].events.len(), count);
        for event in &job.processes[rank].events {
            let Event::Down(_, error) = event else { panic!() };
            assert!(
                error.rank() == Some(1) && error.to_string().ends_with("limit is 9"),
                "{error}"
            );
            assert_eq!(error.kind() == ErrorKind::ResourceExhausted, rank == 1);
        }
    }
}

#[test]
fn a_rank_that_is_out_of_descriptors_still_takes_a_link_that_replaces_one() {
    let mut job = formed(&[0, 1]);
    job.processes[0].shortage = Some(error!(ResourceExhausted, "the limit is 9"));
    job.reset_sockets(1);
    job.send(1, 0, vec![1]);
    job.pass(60 * SECOND);
    assert_eq!(job.processes[0].events, [Event::Message(1, vec![1])]);
}

#[test]
fn a_member_whose_port_another_job_has_taken_is_gone() {
    let mut job = formed(&[0, 1, 2]);
    job.send(1, 2, Vec::new());
    let attempt = job.last_dialled(1);
    let refusal = End::Fault(error!(PermissionDenied, "it refused this rank's secret"));
    job.processes[1].membership.handle_end(attempt, refusal);
    job.pass(10 * MILLISECOND);
    assert!(loss(&job, 1, 2).contains("another process has its address"));
}

#[test]
fn a_rank_whose_root_is_stopped_keeps_to_the_join_timeout() {
    let mut job = claim(&[(0, 3), (1, 3)]);
    job.processes[0].is_stopped = true;
    job.processes[1].membership.handle_delay(115 * SECOND);
    job.pass(7 * SECOND);
    let error = job.processes[1].joined.clone().unwrap().unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::DeadlineExceeded, Some(0)));
}

/// F13. Other hosts cannot reach a rank at a loopback address.
#[test]
fn no_rank_is_listed_at_loopback_beside_one_on_another_host() {
    let listed = |ips: [&str; 3], root: &str| {
        let member = |ip: &str| Member {
            address: (ip.parse::<IpAddr>().unwrap(), 1).into(),
            ipv6: None,
            incarnation: 1,
        };
        let all = (0..).zip(ips.map(|ip| (member(ip), HostInfo::default()))).collect();
        rosters(&all, root.parse::<IpAddr>().unwrap().into()).map(|all| {
            all[0]
                .members
                .iter()
                .map(|it| it.address.ip().to_string())
                .collect::<Vec<_>>()
                .join(" ")
        })
    };
    let spanning = listed(["0.0.0.0", "0.0.0.0", "192.0.2.2"], "192.0.2.1");
    assert_eq!(spanning.unwrap(), "192.0.2.1 192.0.2.1 192.0.2.2");
    assert_eq!(listed(["::", "::", "::1"], "::").unwrap(), "::1 ::1 ::1");
    let error = listed(["0.0.0.0", "127.0.0.1", "192.0.2.2"], "192.0.2.1").unwrap_err();
    assert!(error.to_string().starts_with("rank 1 came by loopback"), "{error}");
}
