//! The limits of this process's control groups, version 1 or 2, and of their ancestors.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::path::{Component, Path, PathBuf};

use crate::procfs;

const USUAL_MOUNT: &str = "/sys/fs/cgroup";

/// A limit on the memory of a cgroup that this process is in.
#[derive(Clone, Debug)]
pub struct MemoryLimit {
    /// The limit.
    pub bytes: usize,
    /// The cgroup file that sets it.
    pub file: PathBuf,
}

impl MemoryLimit {
    /// Every limit that is below the machine's memory, the lowest first.
    pub fn all() -> Vec<Self> {
        let mut limits = Vec::from_iter(own_folders("memory").iter().flat_map(|it| Self::of(it)));
        limits.retain(|limit| limit.bytes < machine_memory());
        limits.sort_by_key(|limit| limit.bytes);
        limits
    }

    /// `memory.high` counts as a limit, because above it a process with unreclaimable memory is
    /// throttled almost to a stop. Version 1 also reports, in `memory.stat`, the limit of ancestors
    /// that a container hides.
    fn of(folder: &Path) -> Option<Self> {
        let plain = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(|name| {
            let file = folder.join(name);
            Some(Self { bytes: number_in(&file)?, file })
        });
        let file = folder.join("memory.stat");
        let stat = read_to_string(&file).unwrap_or_default();
        let inherited = field(&stat, "hierarchical_memory_limit").map(|bytes| Self { bytes, file });
        plain.into_iter().chain([inherited]).flatten().min_by_key(|limit| limit.bytes)
    }

    /// What the cgroup's processes hold now, not counting caches that the kernel can drop.
    pub fn in_use(&self) -> Option<usize> {
        let stat = read_to_string(self.file.with_file_name("memory.stat")).ok()?;
        let anonymous = field(&stat, "total_rss").or_else(|| field(&stat, "anon"))?;
        let shared = field(&stat, "total_shmem").or_else(|| field(&stat, "shmem"))?;
        Some(anonymous.saturating_add(shared))
    }
}

/// The size of the machine's memory.
pub fn machine_memory() -> usize {
    let info = rustix::system::sysinfo();
    info.totalram as usize * info.mem_unit as usize
}

/// How many whole processors' worth of time the lowest CPU quota allows, if there is a quota.
pub fn cpu_quota() -> Option<usize> {
    let of_folder = |folder: &PathBuf| {
        let read = |name| read_to_string(folder.join(name)).ok();
        let of_v1 =
            || Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?));
        parse_quota(&read("cpu.max").or_else(of_v1)?)
    };
    own_folders("cpu").iter().filter_map(of_folder).min()
}

/// The text has a quota and its period. With no quota the first is "max" or -1.
fn parse_quota(text: &str) -> Option<usize> {
    let mut numbers = text.split_whitespace().map(|it| it.parse::<usize>().ok());
    numbers.next()??.checked_div(numbers.next()??)
}

/// A `pids.max` limit that has been reached, and its file.
pub(crate) fn full_task_limit() -> Option<(usize, PathBuf)> {
    own_folders("pids").into_iter().find_map(|folder| {
        let file = folder.join("pids.max");
        let limit = number_in(&file)?;
        (number_in(&folder.join("pids.current"))? >= limit).then_some((limit, file))
    })
}

/// `None` if the file is missing or says "max".
fn number_in(file: &Path) -> Option<usize> {
    read_to_string(file).ok()?.trim().parse().ok()
}

fn field(stat: &str, name: &str) -> Option<usize> {
    stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

fn own_folders(controller: &str) -> BTreeSet<PathBuf> {
    folders(controller, &procfs::read("self", "cgroup"), &procfs::read("self", "mountinfo"))
}

/// Where the files of `controller` may be, for the cgroups in `memberships` and their ancestors.
fn folders(controller: &str, memberships: &str, mounts: &str) -> BTreeSet<PathBuf> {
    let names_it = |list: &str| list.split(',').any(|it| it == controller);
    let mut folders = BTreeSet::new();
    for line in memberships.lines() {
        let (is_v2, path) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", path] => (true, Path::new(path)),
            [_, controllers, path] if names_it(controllers) => (false, Path::new(path)),
            _ => continue,
        };
        let listed = mounts.lines().filter_map(|line| {
            let (place, kind) = line.split_once(" - ")?;
            let fits = match Vec::from_iter(kind.split(' '))[..] {
                ["cgroup2", ..] => is_v2,
                ["cgroup", _, options] => !is_v2 && names_it(options),
                _ => false,
            };
            let mut words = place.split(' ').skip(3).map(|it| it.replace(r"\040", " "));
            words.next().zip(words.next()).filter(|_| fits)
        });
        // Some sandboxes have the cgroup files but list no mount for them.
        let usual = if is_v2 { USUAL_MOUNT.into() } else { format!("{USUAL_MOUNT}/{controller}") };
        for (root, mount) in listed.chain([("/".into(), usual)]) {
            let Ok(below) = path.strip_prefix(root) else { continue };
            if below.components().all(|it| matches!(it, Component::Normal(_))) {
                folders.extend(below.ancestors().map(|it| Path::new(&mount).join(it)));
            }
        }
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_folders(memberships: &str, mounts: &str, expected: &[&str]) {
        let expected = BTreeSet::from_iter(expected.iter().map(PathBuf::from));
        assert_eq!(folders("memory", memberships, mounts), expected);
    }

    #[test]
    fn a_step_of_a_job_is_under_all_its_ancestors() {
        let mounts = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        let all = ["/sys/fs/cgroup", "/sys/fs/cgroup/job_7", "/sys/fs/cgroup/job_7/step:0"];
        assert_folders("0::/job_7/step:0\n", mounts, &all);
        assert_folders("0::/job_7/step:0\n", "", &all);
        assert_folders("0::/../elsewhere\n", mounts, &[]);
    }

    #[test]
    fn a_cpu_quota_is_rounded_down() {
        let texts = ["250000 100000\n", "50000\n 100000\n", "max 100000", "-1 100000", "1 0", ""];
        assert_eq!(texts.map(parse_quota), [Some(2), Some(0), None, None, None, None]);
    }

    #[test]
    fn version_1_is_found_wherever_its_controller_is_mounted() {
        let mounts = "40 36 0:36 /box /cg\\040v1 rw - cgroup cgroup rw,cpu,memory\n\
                      41 36 0:37 / /pids rw - cgroup cgroup rw,pids";
        let usual = ["/sys/fs/cgroup/memory", "/sys/fs/cgroup/memory/box"];
        assert_folders("8:pids:/a\n4:cpu,memory:/box", mounts, &["/cg v1", usual[0], usual[1]]);
    }
}
