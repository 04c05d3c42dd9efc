//! Ranks take their shares of this host, and tell each other of them.

use std::sync::mpsc;
use std::{fs, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::harness::*;

fn cpus(thread: Option<rustix::process::Pid>) -> Vec<usize> {
    let mask = sched_getaffinity(thread).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect()
}

/// The masks of this process's threads, each once.
fn masks() -> Vec<Vec<usize>> {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let ids = threads.map(|it| it.unwrap().file_name().to_str().unwrap().parse().unwrap());
    let mut masks: Vec<_> = ids.map(|id| cpus(rustix::process::Pid::from_raw(id))).collect();
    masks.sort();
    masks.dedup();
    masks
}

/// A job under a mask of two processors, which it is told in `MASK`.
fn on_two_cpus(ranks: usize) -> Option<Job> {
    if std::env::var_os("MASK").is_some() {
        return Some(Job::of(ranks));
    }
    let [.., first, second] = cpus(None)[..] else {
        skip("it needs two processors");
        return None;
    };
    let mask = format!("{first},{second}");
    Some(Job::of(ranks).under(&["taskset", "-c", &mask]).with("MASK", mask))
}

fn mask() -> Vec<usize> {
    given("MASK").split(',').map(|cpu| cpu.parse().unwrap()).collect()
}

#[test]
fn two_ranks_bind_every_thread_apart_and_each_knows_where_the_other_is() {
    let Some(job) = on_two_cpus(2) else { return };
    job.run(|world| {
        let first = world.locality(0)?;
        let second = world.locality(1)?;
        let mut both = [&first.cpus[..], &second.cpus].concat();
        both.sort_unstable();
        assert_eq!((both, &first.host_id), (mask(), &second.host_id));
        assert_eq!(masks(), [world.locality(world.rank())?.cpus]);
        assert!(first.links.iter().any(|link| link.numa == first.numa && link.distance == 10));
        fails(world.locality(2), ErrorKind::InvalidArgument, "no rank 2 in a job of 2");
        world.barrier()
    });
}

/// F19.
#[test]
fn four_ranks_under_a_mask_of_two_stay_inside_it_and_finish() {
    let Some(job) = on_two_cpus(4) else { return };
    job.run(|world| {
        exchange(&world, &[8, MIB]);
        assert!(masks().concat().iter().all(|cpu| mask().contains(cpu)));
        world.close()
    });
}

#[test]
fn binding_can_be_turned_off() {
    let Some(job) = on_two_cpus(2) else { return };
    job.with("TENSORLANE_BIND", "off").run(|world| {
        assert_eq!((masks(), world.locality(world.rank())?.cpus), (vec![mask()], mask()));
        world.barrier()
    });
}

#[test]
fn a_thread_that_the_program_has_placed_stays() {
    let Some(job) = on_two_cpus(2) else { return };
    let main = || {
        let mut far = CpuSet::new();
        far.set(mask()[1 - given("TENSORLANE_RANK").parse::<usize>().unwrap()]);
        let (placed, is_placed) = mpsc::channel();
        thread::spawn(move || {
            placed.send(sched_setaffinity(None, &far)).unwrap();
            loop {
                thread::park();
            }
        });
        is_placed.recv().unwrap().unwrap();
        let world = World::join()?;
        assert_eq!(masks(), Vec::from_iter(mask().into_iter().map(|cpu| vec![cpu])));
        world.barrier()
    };
    job.define(main).spawn_all().finish();
}

#[test]
fn a_locality_is_fetched_once_and_forgotten_when_its_rank_goes() {
    let mut job = Job::of(3).start(|world| {
        if world.rank() == 2 {
            let first = world.locality(1)?;
            pause();
            assert_eq!(world.locality(1)?, first);
            pause();
            eventually(|| world.locality(1).is_err());
            fails(world.locality(1), ErrorKind::Unavailable, "rank 1");
        } else {
            pause();
        }
        Ok(())
    });
    (0..3).for_each(|rank| job.expect(rank, "paused"));
    job.signal(1, Signal::STOP);
    job.resume(2);
    job.expect(2, "paused");
    job.kill(1);
    job.resume(2);
    job.join(2);
    job.resume(0);
    job.finish();
}
