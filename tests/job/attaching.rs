//! Processes that attach to a running job.

use std::thread;
use std::time::Duration;

use ErrorKind::*;
use tensorlane::{Invitation, Reduce, Server, Version};

use crate::harness::*;

#[test]
fn an_attached_process_reads_talks_and_joins_groups_but_is_no_member() {
    let common = |world: &World| {
        let group = world.group("with a guest", [2, 0, 1])?;
        let mut sum = [world.rank() as i64 + 1];
        group.all_reduce_slice(&mut sum, Reduce::Sum)?;
        assert_eq!((sum, world.size(), world.alive()?), ([6], 2, vec![0, 1]));
        assert_eq!(world.attached()?, [2]);
        group.barrier()
    };
    let member = |world: World| {
        world.publish_set("w", 3, [("x", pattern(&world, world.rank() as u64, 3 * MIB))])?;
        world.barrier()?;
        if world.rank() == 1 {
            say(world.invite()?);
        }
        // The guest reads while no rank makes a call.
        pause();
        assert_eq!(world.next_arrival()?, 2);
        assert_pattern(&world.recv(2, "up")?, 7, MIB);
        world.send(2, "down", pattern(&world, 8, MIB))?;
        assert_pattern(&world.fetch(2, "theirs")?, 9, 100);
        assert_eq!(world.route(2)?.transport, transport());
        common(&world)?;
        assert_eq!(world.next_departure()?, 2);
        fails(world.recv(2, "up"), Unavailable, "rank 2");
        assert!(world.attached()?.is_empty());
        world.barrier()?;
        world.close()
    };
    let outsider = |world: World| {
        assert_eq!((world.rank(), world.restarts()), (2, 0));
        world.publish("theirs", pattern(&world, 9, 100))?;
        for rank in 0..2 {
            let set = world.open_set(rank, "w", Version::Current)?;
            assert_pattern(&set.read_all()?[0], rank as u64, 3 * MIB);
            world.send(rank, "up", pattern(&world, 7, MIB))?;
        }
        say("read");
        for rank in 0..2 {
            assert_pattern(&world.recv(rank, "down")?, 8, MIB);
        }
        common(&world)?;
        fails(world.barrier(), FailedPrecondition, "job's own ranks");
        fails(world.invite(), PermissionDenied, "attached");
        let server = Server::start(&world, &Default::default());
        fails(server.and_then(|it| it.join()), FailedPrecondition, "cannot be a worker");
        world.abort("this reaches nobody else");
        Ok(())
    };
    let mut job = Job::of(2).start_with_outsiders(member, outsider);
    let ticket = job.hear(1);
    assert!(ticket.contains("loopback-only") && !ticket.contains("a test's secret"), "{ticket}");
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    let guest = job.spawn_outsider(&ticket, None);
    job.expect(guest, "read");
    (0..2).for_each(|rank| job.resume(rank));
    job.finish();
}

#[test]
fn the_death_of_an_attached_process_harms_nobody() {
    let member = |world: World| {
        world.publish("x", pattern(&world, 1, 8 * MIB))?;
        say(world.invite()?);
        for guest in 1..3 {
            assert_eq!(world.next_arrival()?, guest);
            world.send(guest, "never received", pattern(&world, 2, 2 * MIB))?;
            say("sent");
            assert_eq!(world.next_departure()?, guest);
        }
        world.withdraw("x")?;
        eventually(|| world.memory_usage().in_use == 0);
        world.barrier()?;
        world.close()
    };
    let outsider = |world: World| {
        let held = world.open(0, "x")?;
        assert_pattern(&held.read()?, 1, 8 * MIB);
        say("reading");
        loop {
            assert_pattern(&held.read()?, 1, 8 * MIB);
        }
    };
    let mut job = Job::of(1).start_with_outsiders(member, outsider);
    let ticket = job.hear(0);
    for _ in 0..2 {
        let guest = job.spawn_outsider(&ticket, None);
        job.expect(guest, "reading");
        job.expect(0, "sent");
        job.kill(guest);
    }
    job.finish();
}

#[test]
fn attached_processes_reach_each_other_and_hear_of_an_abort() {
    Job::of(1).run(|world| {
        let first = World::attach(world.invite()?)?;
        let second = World::attach(world.invite()?)?;
        assert_eq!((first.attached()?, second.attached()?), (vec![1, 2], vec![1, 2]));
        first.send(2, "x", pattern(&first, 1, MIB))?;
        assert_pattern(&second.recv(1, "x")?, 1, MIB);
        world.detach(1)?;
        fails(first.recv(0, "x"), Unavailable, "rank 0");
        fails(second.recv(1, "x"), Unavailable, "rank 1");
        world.abort("the disk is full");
        fails(second.recv(0, "x"), Aborted, "the disk is full");
        Ok(())
    });
}

#[test]
fn an_attached_process_that_aborts_has_departed() {
    Job::of(1).run(|world| {
        let guest = World::attach(world.invite()?)?;
        guest.abort("it has no model");
        assert_eq!(world.next_departure()?, 1);
        fails(world.recv(1, "x"), Unavailable, "it has no model");
        fails(guest.recv(0, "x"), Aborted, "it has no model");
        world.barrier()
    });
}

#[test]
fn what_departed_processes_have_sent_is_kept_up_to_a_limit() {
    const EACH: i32 = 12_000;
    Job::of(1).run(|world| {
        for _ in 0..3 {
            let guest = World::attach(world.invite()?)?;
            (0..EACH).try_for_each(|it| guest.send(0, "x", Tensor::scalar(it)))?;
            guest.send(0, "last", Tensor::scalar(0))?;
            world.recv(guest.rank(), "last")?;
            assert!(world.probe(1, "x")?.is_some());
            guest.close()?;
        }
        eventually(|| !matches!(world.probe(1, "x"), Ok(Some(_))));
        fails(world.recv(1, "x"), Unavailable, "rank 1");
        (0..EACH).for_each(|it| assert_eq!(world.recv(3, "x").unwrap(), Tensor::scalar(it)));
        Ok(())
    });
}

#[test]
fn a_wrong_or_stale_ticket_gets_a_clear_error() {
    Job::of(1).run(|world| {
        let ticket = world.invite()?.to_string();
        fails(World::attach(""), InvalidArgument, "empty");
        fails(World::attach("localhost:7000"), InvalidArgument, "not a ticket");
        fails(World::attach(&ticket[..ticket.len() - 9]), InvalidArgument, "cut off");
        let brief =
            world.invite_with(&Invitation::default().expires_in(Duration::from_millis(1)))?;
        thread::sleep(Duration::from_millis(20));
        fails(World::attach(brief), PermissionDenied, "expired");
        let revoked = world.invite()?;
        world.revoke(&revoked)?;
        fails(World::attach(revoked), PermissionDenied, "revoked");
        let elsewhere = Invitation::default().interface("nonesuch0");
        assert!(world.invite_with(&elsewhere).unwrap_err().to_string().contains("nonesuch0"));
        assert_eq!(World::attach(format!("{ticket}\r\n"))?.rank(), 1);
        world.close()?;
        fails(World::attach(ticket), Unavailable, "has ended");
        Ok(())
    });
}

mod hosts {
    use super::*;

    #[test]
    fn a_job_on_loopback_says_so_and_opens_to_other_hosts_when_asked() {
        if !is_isolated() {
            return;
        }
        let main = || {
            if !is_outsider() {
                let world = World::join()?;
                world.publish("x", pattern(&world, world.rank() as u64, 3 * MIB))?;
                world.barrier()?;
                if world.rank() == 1 {
                    say(world.invite()?);
                    say(world.invite_with(&Invitation::default().interface("eth0"))?);
                }
                assert_pattern(&world.recv(world.next_arrival()?, "up")?, 5, MIB);
                world.next_departure()?;
                return world.close();
            }
            if ticket().contains("loopback-only") {
                fails(World::attach(ticket()), FailedPrecondition, "an address or an interface");
                return Ok(());
            }
            let world = World::attach(ticket())?;
            for rank in [1, 0] {
                assert_pattern(&world.fetch(rank, "x")?, rank as u64, 3 * MIB);
                assert_eq!(world.route(rank)?.transport, Transport::Tcp);
                world.send(rank, "up", pattern(&world, 5, MIB))?;
            }
            world.close()
        };
        let job = Job::of(2).define(main);
        let mut network = Network::new();
        let [home, away] = [(); 2].map(|()| network.host(1500));
        let mut job = job.on(&[&home, &home]).at([127, 0, 0, 1].into()).spawn_all();
        for _ in 0..2 {
            let guest = job.spawn_outsider(&job.hear(1), Some(&away));
            job.join(guest);
        }
        job.finish();
    }
}
