//! A thread's CPU mask.

use rustix::thread::{CpuSet, sched_setaffinity};

/// Keeps the calling thread to the processors `cpus`. If it may use none of them, its mask stays.
pub fn bind_thread(cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    let _ = sched_setaffinity(None, &set);
}
