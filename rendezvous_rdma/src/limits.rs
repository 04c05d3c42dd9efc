//! What the limits of the process leave to a rank.

use tensorlane_base::Settings;
use tensorlane_memory_registry::Limit;
use tensorlane_os::cgroup::{MemoryLimit, cpu_quota};
use tensorlane_tensor::CopyPermit;

use crate::wire::{CONSUMED_BATCH, INLINE_LIMIT};

/// A peer takes the cluster's link and, on `shm`, a socket, a ring and a bell; and one more while both
/// ends dial or a descriptor is passed. On another host it takes a lifeline in place of the ring and
/// the bell.
const DESCRIPTORS_PER_PEER: usize = 5;
/// For the providers, the threads and the arena's chunks.
const DESCRIPTORS_PER_RANK: usize = 96;

/// Makes room for the descriptors of a job of `size` ranks. Call it before opening any.
pub fn raise_descriptor_limit(size: usize) {
    let need = DESCRIPTORS_PER_RANK + DESCRIPTORS_PER_PEER * size.saturating_sub(1);
    tensorlane_os::limits::raise_descriptor_limit(need);
}

/// The most registered memory for one of a host's ranks.
pub fn arena_limit(settings: &Settings, ranks_on_host: usize) -> Limit {
    match settings.arena_limit {
        None => Limit::shared(MemoryLimit::all(), ranks_on_host),
        given => given.into(),
    }
}

/// Lets large copies use the cores that a rank has to itself, within its part of any CPU quota.
pub fn copy_permit(
    settings: &Settings,
    own_cores: &[Vec<usize>],
    ranks_on_host: usize,
) -> CopyPermit {
    /// More threads than this gain little, since memory is then the limit.
    const MOST: usize = 4;
    let quota = || cpu_quota().map_or(MOST, |cpus| cpus / ranks_on_host.max(1));
    let threads = settings.copy_threads.unwrap_or_else(|| own_cores.len().min(MOST).min(quota()));
    // Helpers that were asked for beyond those cores run wherever their caller may.
    let cpus = if threads <= own_cores.len() { own_cores.concat() } else { Vec::new() };
    CopyPermit::new(threads, cpus)
}

/// How many tensors one rank may have yet to receive from this one. A small one waits on its
/// receiver's heap, which a cgroup counts and the arena does not.
pub fn send_window(limit: &Limit) -> usize {
    /// A full one, with its place in the table.
    const INLINE_COST: usize = INLINE_LIMIT + 512;
    limit
        .cgroup_share()
        .map_or(usize::MAX, |bytes| (bytes / 2 / INLINE_COST).max(4 * CONSUMED_BATCH))
}
