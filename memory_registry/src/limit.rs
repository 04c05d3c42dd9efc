//! How far an arena may grow, and why.

use std::sync::Arc;

use tensorlane_base::settings::{ARENA_LIMIT, show_bytes};
use tensorlane_base::{Result, ensure};
use tensorlane_os::HUGE_PAGE;
use tensorlane_os::cgroup::{MemoryLimit, machine_memory};

/// Of a rank's share of its cgroup, the program is left half, up to this much, and at least a quarter.
const PROGRAM: usize = 1 << 30;
/// An arena leaves a sixteenth of its cgroup free, up to this much.
const MARGIN: usize = 1 << 30;

/// The limit of an [`Arena`](crate::Arena).
#[derive(Clone)]
pub struct Limit {
    pub(crate) bytes: usize,
    /// Where it came from, for a person to read.
    pub(crate) source: Arc<str>,
    /// A program may take more of these than was left to it, so the arena looks before it grows.
    cgroups: Arc<[MemoryLimit]>,
}

/// What the user has set, or else the size of the machine's memory.
impl From<Option<usize>> for Limit {
    fn from(setting: Option<usize>) -> Self {
        let (bytes, source) = match setting {
            Some(bytes) => (bytes, format!("set by {ARENA_LIMIT}")),
            None => (machine_memory(), "the machine's memory".into()),
        };
        Self { bytes, source: source.into(), cgroups: [].into() }
    }
}

impl Limit {
    /// The limit for one of `ranks` ranks in these cgroups.
    pub fn shared(cgroups: Vec<MemoryLimit>, ranks: usize) -> Self {
        let Some(lowest) = cgroups.iter().min_by_key(|it| it.bytes) else { return None.into() };
        let ranks = ranks.max(1);
        let share = lowest.bytes / ranks;
        let program = (share / 2).min(PROGRAM).max(share / 4);
        let bytes = ((share - program) / HUGE_PAGE).max(1) * HUGE_PAGE;
        let source = format!(
            "the cgroup's {} in {}, shared by {ranks} rank{}, less room for the program",
            show_bytes(lowest.bytes),
            lowest.file.display(),
            if ranks == 1 { "" } else { "s" }
        );
        Self { bytes, source: source.into(), cgroups: cgroups.into() }
    }

    /// The limit, if it comes from a cgroup.
    pub fn cgroup_share(&self) -> Option<usize> {
        (!self.cgroups.is_empty()).then_some(self.bytes)
    }

    /// Fails if touching `len` more bytes would bring a cgroup near the point where the kernel kills.
    pub(crate) fn check_cgroups(&self, len: usize) -> Result<()> {
        for cgroup in self.cgroups.iter() {
            let Some(in_use) = cgroup.in_use() else { continue };
            let margin = (cgroup.bytes / 16).min(MARGIN);
            ensure!(
                in_use.saturating_add(len) <= cgroup.bytes - margin,
                ResourceExhausted,
                "no room for {} more of registered memory: the cgroup's processes hold {} and its \
                 limit is {} ({}); drop tensors, receive those that were sent, give the job more \
                 memory, or overrule this with {ARENA_LIMIT}",
                show_bytes(len),
                show_bytes(in_use),
                show_bytes(cgroup.bytes),
                cgroup.file.display()
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_share_leaves_a_smaller_fraction_to_the_program() {
        let limit = |mib: usize, ranks| {
            let cgroups =
                [mib, 2 * mib].map(|it| MemoryLimit { bytes: it << 20, file: "f".into() });
            Limit::shared(cgroups.into(), ranks).bytes >> 20
        };
        let limits = [limit(8, 64), limit(256, 2), limit(3 << 10, 1), limit(512 << 10, 8)];
        assert_eq!(limits, [2, 64, 2 << 10, 48 << 10]);
    }
}
