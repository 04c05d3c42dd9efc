//! In the guest with two NUMA nodes, which have one processor each.

use std::{fs, thread};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::harness::*;

/// The nodes on which the kernel reports pages of a tensor that a thread on `cpu` first touched.
fn nodes_of_pages(world: &World, cpu: usize) -> Vec<usize> {
    let mut mask = CpuSet::new();
    mask.set(cpu);
    let make = || sched_setaffinity(None, &mask).map(|()| pattern(world, 0, 16 * MIB)).unwrap();
    let tensor = thread::scope(|scope| scope.spawn(make).join().unwrap());
    let start = format!("{:x} ", tensor.as_bytes().unwrap().as_ptr().addr());
    let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
    let words = maps.lines().find(|line| line.starts_with(&start)).unwrap().split(' ');
    words.filter_map(|word| word.strip_prefix('N')?.split_once('=')?.0.parse().ok()).collect()
}

#[test]
fn an_arenas_pages_are_on_the_ranks_node_whoever_touches_them() {
    for bind in ["on", "cores"] {
        if !is_in_guest() {
            return;
        }
        Job::of(2).with("TENSORLANE_BIND", bind).run(|world| {
            let own = world.rank();
            let other = 1 - world.rank();
            let locality = world.locality(own)?;
            assert_eq!(
                (locality.numa, locality.cpus, locality.nics),
                (own, vec![own], vec!["rxe0".into()])
            );
            let expected = if given("TENSORLANE_BIND") == "on" { own } else { other };
            assert_eq!(nodes_of_pages(&world, other), [expected]);
            world.barrier()
        });
    }
}
