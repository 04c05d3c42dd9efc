//! The limits of the process: each is an error that says what to do, and blames no healthy peer.

use std::fs::{self, File};
use std::path::Path;

use ErrorKind::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

const NO_DESCRIPTOR: &str = "the limit on open descriptors is 200, all are in use, and this rank \
    needs up to 101 besides the program's own; raise it with `ulimit -n`";

fn set_soft_limit(resource: Resource, limit: Option<usize>) {
    let maximum = getrlimit(resource).maximum;
    let current = limit.map(|it| it as u64).or(maximum);
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

/// Leaves just `spare` descriptors free until the result drops.
fn use_up_descriptors(spare: usize) -> Vec<File> {
    set_soft_limit(Resource::Nofile, Some(200));
    let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len() - spare);
    files
}

#[test]
fn the_soft_limit_on_descriptors_is_raised_and_no_further_than_is_ample() {
    Job::of(6).under(&["prlimit", "--nofile=20:"]).run(|world| {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        assert!(current == maximum || (1 << 16..1 << 17).contains(&current.unwrap()));
        exchange(&world, &[4096]);
        world.barrier()
    });
}

#[test]
fn running_out_of_descriptors_at_any_point_of_connecting_names_the_limit_at_both_ends() {
    let job = |transport: Transport, limited: usize, spare: usize| {
        Job::of(2).over(transport).with("LIMITED", limited).with("SPARE", spare).start(|world| {
            let limited = given("LIMITED").parse().unwrap();
            let spare = given("SPARE").parse().unwrap();
            let _files = (world.rank() == limited).then(|| use_up_descriptors(spare));
            world.barrier()?;
            match world.route(1 - world.rank()) {
                Ok(_) => say("connected"),
                refused => {
                    let error = fails(refused, ResourceExhausted, NO_DESCRIPTOR);
                    assert_eq!(error.rank(), Some(limited));
                    say("refused");
                }
            }
            world.barrier()
        })
    };
    let transports = [Transport::Shm, Transport::Tcp, Transport::SoftRoce];
    for (transport, limited) in transports.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let connects = |&spare: &usize| {
            let job = job(transport, limited, spare);
            let outcome = job.hear(0);
            job.expect(1, &outcome);
            job.finish();
            outcome == "connected"
        };
        assert!(matches!((0..8).find(connects), Some(1..)));
    }
}

#[test]
fn memory_of_a_neighbours_that_cannot_be_mapped_yet_is_mapped_later() {
    const LEN: usize = 128 * MIB;
    Job::of(2).over(Transport::Shm).run(|world| {
        world.route(1 - world.rank())?;
        if world.rank() == 0 {
            let mut sent = Vec::new();
            for seed in 0..2 {
                sent.push(pattern(&world, seed, LEN));
                await_signal(&world, 1);
                world.send(1, "x", &sent[seed as usize])?;
            }
            await_signal(&world, 1);
            return Ok(());
        }
        let files = use_up_descriptors(0);
        signal(&world, 0);
        let error = fails(world.recv_view(0, "x"), ResourceExhausted, NO_DESCRIPTOR);
        assert_eq!(error.rank(), None);
        drop(files);
        assert_pattern(&world.recv_view(0, "x")?, 0, LEN);

        set_soft_limit(Resource::As, Some(kilobytes("status", "VmSize:") + LEN / 2));
        signal(&world, 0);
        let error = fails(world.recv_view(0, "x"), ResourceExhausted, "the address space limit is");
        assert!(error.rank().is_none() && error.to_string().contains("ulimit -v"), "{error}");
        set_soft_limit(Resource::As, None);
        assert_pattern(&world.recv_view(0, "x")?, 1, LEN);
        signal(&world, 0);
        Ok(())
    });
}

#[test]
fn an_arena_that_meets_a_limit_says_which_and_goes_on_below_it() {
    Job::of(2).run(|world| {
        exchange(&world, &[4096]);
        let held = world.empty::<u8>([64 * MIB])?;
        set_soft_limit(Resource::Fsize, Some(4 * MIB));
        let words = "the file size limit is 4 MiB, and this needs a file of 6 MiB; raise it with";
        fails(world.empty::<u8>([6 * MIB]), ResourceExhausted, words);
        // The usual eighth of the arena's size would pass the limit.
        let small = world.empty::<u8>([3 * MIB])?;
        set_soft_limit(Resource::Fsize, None);

        set_soft_limit(Resource::As, Some(kilobytes("status", "VmSize:") + 32 * MIB));
        fails(world.empty::<u8>([256 * MIB]), ResourceExhausted, "`ulimit -v unlimited`");
        set_soft_limit(Resource::As, None);

        let files = use_up_descriptors(0);
        fails(world.empty::<u8>([16 * MIB]), ResourceExhausted, NO_DESCRIPTOR);
        drop((files, small, held));
        exchange(&world, &[4096, 6 * MIB]);
        Ok(())
    });
}

#[test]
fn a_capture_that_outgrows_the_limit_on_files_is_an_error_of_its_own_rank() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::of(2).over(Transport::SoftRoce);
    job.with("TENSORLANE_SOFT_ROCE_PCAP", folder.path().join("run.pcap").display()).run(|world| {
        if world.rank() == 0 {
            world.send(1, "x", pattern(&world, 0, 2 * MIB))?;
        } else {
            set_soft_limit(Resource::Fsize, Some(2 * MIB));
        }
        let last = if world.rank() == 0 { world.recv(1, "never") } else { world.recv(0, "x") };
        assert_eq!(fails(last, ResourceExhausted, "the file size limit is 2").rank(), Some(1));
        world.barrier()?;
        assert_eq!(world.clone().close().is_err(), world.rank() == 0);
        Ok(())
    });
}

#[test]
fn small_tensors_that_fill_their_receiver_s_address_space_are_an_error() {
    Job::of(2).with("MALLOC_ARENA_MAX", 1).run(|world| {
        world.route(1 - world.rank())?;
        let small = pattern(&world, 0, 1024);
        if world.rank() == 1 {
            set_soft_limit(Resource::As, Some(kilobytes("status", "VmSize:") + 32 * MIB));
        }
        world.barrier()?;
        let refusal = match world.rank() {
            0 => (0..1 << 19).try_for_each(|_| world.send(1, "x", &small)),
            _ => world.recv(0, "never").map(drop),
        };
        if world.rank() == 1 {
            assert_eq!(fails(refusal, ResourceExhausted, "ulimit -v").rank(), Some(1));
        } else {
            assert_eq!(refusal.unwrap_err().rank(), Some(1));
        }
        world.barrier()?;
        let _ = world.close();
        Ok(())
    });
}

#[test]
fn a_thread_that_cannot_start_names_the_limit() {
    Job::of(1)
        .define(|| {
            set_soft_limit(Resource::Nproc, Some(1));
            // Root is exempt, except in a user namespace, where it cannot become nobody either.
            let _ = rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534));
            let words =
                "limit on processes and threads is 1, and this process alone needs at least";
            let error = fails(World::join(), ResourceExhausted, words);
            assert!(error.to_string().contains("ulimit -u"), "{error}");
            Ok(())
        })
        .spawn_all()
        .finish();
}

/// Ranks that see an empty folder in place of the cgroups, and a membership of `/job/step`.
fn in_mock_cgroup(size: usize, membership: &str) -> Job {
    let script = format!(
        "mount -t tmpfs mock /sys/fs/cgroup; echo {membership}:/job/step >/sys/fs/cgroup/self
         mount --bind /sys/fs/cgroup/self /proc/$$/cgroup; exec \"$@\""
    );
    Job::of(size).under(&["unshare", "--mount", "sh", "-ec", &script, "sh"])
}

fn write_mock(file: &str, text: impl ToString) {
    let file = Path::new("/sys/fs/cgroup").join(file);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text.to_string()).unwrap();
}

#[test]
fn the_default_arena_is_a_share_of_the_lowest_limit_of_a_cgroup_or_its_ancestors() {
    if !is_isolated() {
        return;
    }
    for (membership, file) in
        [("0:", "job/memory.max"), ("4:memory", "memory/job/memory.limit_in_bytes")]
    {
        let job = in_mock_cgroup(2, membership).with("FILE", file).define(|| {
            let file = given("FILE");
            write_mock(&file, 128 * MIB);
            write_mock(&file.replace("job", "job/step"), 512 * MIB);
            let world = World::join()?;
            assert_eq!(world.memory_usage().limit, 32 * MIB);
            let words = format!("the cgroup's 128 MiB in /sys/fs/cgroup/{file}, shared by 2 ranks");
            fails(world.empty::<u8>([33 * MIB]), ResourceExhausted, &words);
            world.empty::<u8>([32 * MIB]).map(drop)
        });
        job.spawn_all().finish();
    }
}

#[test]
fn small_tensors_wait_for_their_receiver_too_before_they_fill_the_cgroup() {
    if !is_isolated() {
        return;
    }
    let job = in_mock_cgroup(2, "0:").define(|| {
        write_mock("job/memory.max", 64 * MIB);
        let world = World::join()?;
        let small = |seed| pattern(&world, seed, 1024);
        if world.rank() == 1 {
            let sent: u64 =
                String::from_utf8(world.get_value(0, "sent")?).unwrap().parse().unwrap();
            return (0..3 * sent)
                .try_for_each(|seed| world.recv(0, "x").map(|it| assert_pattern(&it, seed, 1024)));
        }
        let brief = world.with_timeout(seconds(1));
        let sends = (0..).map(|seed| (seed, brief.send(1, "x", small(seed))));
        let (sent, refusal) = sends.take(32 << 10).find(|it| it.1.is_err()).unwrap();
        fails(refusal, ResourceExhausted, "the cgroup");
        world.set_value("sent", sent.to_string())?;
        (sent..3 * sent).try_for_each(|seed| world.send(1, "x", small(seed)))
    });
    job.spawn_all().finish();
}

#[test]
fn an_arena_does_not_grow_into_what_the_program_has_taken_of_its_cgroup() {
    if !is_isolated() {
        return;
    }
    let job = in_mock_cgroup(1, "0:").define(|| {
        let hold = |mib: usize| {
            write_mock("job/memory.stat", format!("anon {}\nfile 999999999\nshmem 0", mib * MIB));
        };
        write_mock("job/memory.max", 128 * MIB);
        hold(110);
        let world = World::join()?;
        let words = "the cgroup's processes hold 110 MiB and its limit is 128 MiB";
        fails(world.empty::<u8>([16 * MIB]), ResourceExhausted, words);
        hold(100);
        drop(world.empty::<u8>([16 * MIB])?);
        hold(128);
        world.empty::<u8>([16 * MIB]).map(drop)
    });
    job.spawn_all().finish();
}
