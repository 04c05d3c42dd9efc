//! Which of several launchers is the innermost.
//!
//! A rank inherits the variables of every launcher around it, and they do not say which came last.
//! Its ancestors do: going up from the rank, the innermost launcher's variables are the first to go.

use std::collections::BTreeMap;
use std::fs;

use crate::settings::{LAUNCHER, RANK, SIZE};

/// Reused process ids could make a circle of parents.
const MAX_ANCESTORS: usize = 64;

type Variables = BTreeMap<String, String>;

/// In order of preference, for those whose nesting cannot be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Launcher {
    /// Our own variables, set by the user.
    Hand,
    /// `tensorlane launch`.
    Ours,
    Torchrun,
    Pmix,
    PmiDescriptor,
    PmiPort,
    /// With the variable that shows it.
    Unsupported(&'static str),
    Slurm,
    /// `RANK`, `WORLD_SIZE` and `MASTER_ADDR`, from an operator or a script.
    TorchVariables,
}

impl Launcher {
    /// The variables that say which rank of which job a process is.
    fn identity(&self) -> &[&'static str] {
        match self {
            Self::Hand | Self::Ours => &[RANK, SIZE, LAUNCHER],
            Self::Torchrun | Self::TorchVariables => &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
            Self::Pmix => &["PMIX_NAMESPACE", "PMIX_RANK"],
            Self::PmiDescriptor => &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
            Self::PmiPort => &["PMI_PORT", "PMI_ID"],
            Self::Unsupported(name) => std::slice::from_ref(name),
            Self::Slurm => &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"],
        }
    }

    /// Whether `program` is the daemon that starts its ranks. A daemon on another host has no
    /// variables of any launcher's, though it hands on those that were around the command.
    fn has_daemon(self, program: &str) -> bool {
        match self {
            Self::Pmix => ["orted", "prted"].contains(&program),
            Self::PmiDescriptor | Self::PmiPort => program == "hydra_pmi_proxy",
            Self::Slurm => program == "slurmstepd",
            _ => false,
        }
    }
}

/// A process's name, and the variables that it was started with.
pub struct Process {
    pub program: String,
    /// None, if they cannot be read.
    pub variables: Variables,
}

impl Process {
    /// Whether it is not the rank of `launcher` that a process with `variables` is.
    pub fn lacks(&self, launcher: Launcher, variables: &Variables) -> bool {
        launcher.identity().iter().any(|&name| self.variables.get(name) != variables.get(name))
    }
}

/// This process and its ancestors, nearest first, as far as `/proc` shows them.
pub fn lineage() -> Vec<Process> {
    let parent = |id: &String| {
        let status = fs::read(format!("/proc/{id}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
        (parent != "0").then(|| parent.to_owned())
    };
    let process = |id: String| {
        let read = |file| {
            let bytes = fs::read(format!("/proc/{id}/{file}")).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let environment = read("environ");
        let variables = (environment.split('\0').filter_map(|it| it.split_once('=')))
            .map(|(name, value)| (name.to_owned(), value.trim().to_owned()))
            .filter(|(_, value)| !value.is_empty());
        Process { program: read("comm").trim().into(), variables: variables.collect() }
    };
    std::iter::successors(Some("self".into()), parent).take(MAX_ANCESTORS).map(process).collect()
}

/// The innermost of `launchers`, of which there is at least one, and those known to be around it.
pub fn innermost(
    launchers: &[Launcher],
    variables: &Variables,
    lineage: &[Process],
    is_single: impl Fn(Launcher) -> bool,
) -> (Launcher, Vec<Launcher>) {
    let lacked_by = |process: &Process| {
        Vec::from_iter(launchers.iter().copied().filter(|&it| process.lacks(it, variables)))
    };
    // A process that sets its title overwrites its own record of its variables.
    let is_blank = lineage.first().is_some_and(|own| lacked_by(own) == launchers);
    let boundary = (lineage.iter().skip(is_blank.into()))
        .map(|process| (&*process.program, lacked_by(process)))
        .find(|(_, lacked)| !lacked.is_empty());
    let (program, inner) = boundary.unwrap_or(("", launchers.to_vec()));

    // Several go at once at a daemon, and where a wrapper has set variables and replaced itself.
    let nearest = inner.iter().copied().min_by_key(|&it| {
        let is_launchers_own = it.has_daemon(program);
        (it != Launcher::Hand, !is_launchers_own, it)
    });
    let nearest = nearest.unwrap_or(launchers[0]);
    // A launcher of one task only places a rank that the user has described.
    let described = match is_single(nearest) {
        true if launchers.contains(&Launcher::Hand) => Some(Launcher::Hand),
        true if nearest > Launcher::Torchrun => {
            inner.iter().copied().find(|&it| it == Launcher::TorchVariables)
        }
        _ => None,
    };
    let chosen = described.unwrap_or(nearest);
    // torchrun would be an ancestor if it were inside a daemon.
    let is_outer = |it: &Launcher| {
        *it != chosen
            && (!inner.contains(it) || (*it == Launcher::Torchrun && chosen.has_daemon(program)))
    };
    (chosen, launchers.iter().copied().filter(is_outer).collect())
}
