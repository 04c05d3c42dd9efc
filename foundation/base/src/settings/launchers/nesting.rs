//! Which of several launchers is the innermost.
//!
//! A rank inherits the variables of every launcher around it, and they do not say which came last.
//! Its ancestors do: going up from the rank, the innermost launcher's variables are the first to go.

use std::collections::BTreeMap;

use tensorlane_os::procfs;

use crate::settings::names::{LAUNCHER, RANK, SIZE};

/// Reused process ids could make a circle of parents.
const MAX_ANCESTORS: usize = 64;

/// How the names of Slurm's and MPI's variables start.
const LAUNCHERS_PREFIXES: [&str; 4] = ["SLURM", "PMI", "OMPI", "MPI"];
/// With these, a process is a rank of a job of PyTorch's.
pub const TORCH_VARIABLES: [&str; 3] = ["RANK", "WORLD_SIZE", "MASTER_ADDR"];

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
    /// Whether it describes a rank by PyTorch's variables.
    pub fn is_torchs(self) -> bool {
        matches!(self, Self::Torchrun | Self::TorchVariables)
    }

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
    pub fn has_daemon(self, program: &str) -> bool {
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
    /// Their names, in order. A launcher and `env` add theirs at the end, and a shell shuffles them.
    pub names: Vec<String>,
}

impl Process {
    /// Whether it is not the rank of `launcher` that a process with `variables` is.
    pub fn lacks(&self, launcher: Launcher, variables: &Variables) -> bool {
        launcher.identity().iter().any(|&name| self.variables.get(name) != variables.get(name))
    }

    /// Whether our variables are known to have been added after Slurm's and MPI's.
    fn has_ours_last(&self) -> bool {
        let is_launchers = |name: &str| LAUNCHERS_PREFIXES.iter().any(|it| name.starts_with(it));
        self.names.iter().rev().take_while(|it| !is_launchers(it)).any(|it| it == SIZE)
    }

    /// Whether PyTorch's are known to have been there before those of `launcher`.
    fn has_torchs_before(&self, launcher: Launcher) -> bool {
        let earlier = || self.names.iter().take_while(|it| !launcher.identity().contains(&&***it));
        TORCH_VARIABLES.iter().all(|name| earlier().any(|it| it == name))
    }
}

/// The folders in `/proc` of this process and its ancestors, nearest first, as far as it shows them.
pub fn ancestry() -> impl Iterator<Item = String> {
    let parent = |id: &String| procfs::status(id, "PPid").filter(|parent| parent != "0");
    std::iter::successors(Some("self".into()), parent).take(MAX_ANCESTORS)
}

/// Those processes themselves.
pub fn lineage() -> Vec<Process> {
    let process = |id: String| {
        let read = |file| procfs::read(&id, file);
        let environment = read("environ");
        let variables = (environment.split('\0').filter_map(|it| it.split_once('=')))
            .map(|(name, value)| (name.to_owned(), value.trim().to_owned()))
            .filter(|(_, value)| !value.is_empty());
        let names = variables.clone().map(|it| it.0).collect();
        Process { program: read("comm").trim().into(), variables: variables.collect(), names }
    };
    ancestry().map(process).collect()
}

/// The innermost of `launchers`, of which there is at least one, and those known to be around it.
pub fn innermost(
    launchers: &[Launcher],
    variables: &Variables,
    lineage: &[Process],
    size: impl Fn(Launcher) -> Option<usize>,
) -> (Launcher, Vec<Launcher>) {
    let is_single = |it| size(it) == Some(1);
    let lacked_by = |process: &Process| {
        Vec::from_iter(launchers.iter().copied().filter(|&it| process.lacks(it, variables)))
    };
    // A process that sets its title overwrites its own record of its variables.
    let is_blank = lineage.first().is_some_and(|own| lacked_by(own) == launchers);
    let boundary = (is_blank.into()..lineage.len()).find(|&at| !lacked_by(&lineage[at]).is_empty());
    let (inside, outside) = lineage.split_at(boundary.unwrap_or(lineage.len()));
    let program = outside.first().map_or("", |it| &it.program);
    let inner = outside.first().map_or(launchers.to_vec(), lacked_by);

    // Several go at once at a daemon, and where a wrapper has set variables and replaced itself. A
    // daemon that mpiexec has started itself has the variables that it hands on.
    let is_remote = !outside.iter().any(|it| it.program.starts_with("mpi"));
    let task = inside.last();
    // Ours are taken for a wrapper's, unless that could make a world of one of each of a daemon's ranks.
    let may_be_handed_on =
        is_single(Launcher::Hand) && is_remote && !task.is_some_and(Process::has_ours_last);
    let nearest = inner.iter().copied().min_by_key(|&it| {
        let is_wrappers = it == Launcher::Hand && !may_be_handed_on;
        (!is_wrappers, !it.has_daemon(program), it)
    });
    let nearest = nearest.unwrap_or(launchers[0]);
    let has_torchs = inner.contains(&Launcher::TorchVariables);
    let are_torchs_handed_on = nearest.has_daemon(program)
        && is_remote
        && task.is_some_and(|it| it.has_torchs_before(nearest));
    let is_part = size(Launcher::TorchVariables) > size(nearest).max(Some(1));
    let chosen = match nearest {
        // A wrapper has translated its variables, unless they make a world of one of a later rank.
        Launcher::Unsupported(name)
            if has_torchs && (!is_single(Launcher::TorchVariables) || variables[name] == "0") =>
        {
            Launcher::TorchVariables
        }
        // A launcher of one task only places a rank that the user has described.
        _ if is_single(nearest) && launchers.contains(&Launcher::Hand) => Launcher::Hand,
        _ if is_single(nearest) && has_torchs => Launcher::TorchVariables,
        Launcher::Hand => nearest,
        // A wrapper has made its tasks ranks of a larger job.
        _ if has_torchs && is_part && !are_torchs_handed_on => Launcher::TorchVariables,
        _ => nearest,
    };
    // Inside a daemon, torchrun would be an ancestor, and a wrapper would not describe a single rank.
    let is_handed_on = |it| {
        chosen.has_daemon(program)
            && (it == Launcher::Torchrun
                || (it == Launcher::TorchVariables && (is_single(it) || are_torchs_handed_on)))
    };
    let is_outer = |&it: &Launcher| it != chosen && (!inner.contains(&it) || is_handed_on(it));
    (chosen, launchers.iter().copied().filter(is_outer).collect())
}
