//! Which of several launchers is the innermost.
//!
//! A rank inherits the variables of every enclosing launcher, and they do not show which was set
//! last. The process tree does: walking up from the rank, the innermost launcher's variables are
//! the first to disappear.

use std::collections::BTreeMap;

use tensorlane_os::procfs;

use crate::settings::names::{LAUNCHER, RANK, SIZE};

/// Bounds the walk, because reused process ids could form a cycle of parents.
const MAX_ANCESTORS: usize = 64;

/// The prefixes of Slurm's and MPI's variables.
const LAUNCHER_PREFIXES: [&str; 4] = ["SLURM", "PMI", "OMPI", "MPI"];
/// A process with all of these is a rank of a `torch.distributed` job.
pub const TORCH_VARIABLES: [&str; 3] = ["RANK", "WORLD_SIZE", "MASTER_ADDR"];

type Variables = BTreeMap<String, String>;

/// The launchers that we recognise. Where their nesting cannot be determined, the earlier wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Launcher {
    /// The `TENSORLANE_` variables, set by the user.
    Manual,
    /// `tensorlane launch`.
    Ours,
    Torchrun,
    Pmix,
    PmiDescriptor,
    PmiPort,
    /// A launcher that we cannot bootstrap from, with the variable that revealed it.
    Unsupported(&'static str),
    Slurm,
    /// `RANK`, `WORLD_SIZE` and `MASTER_ADDR`, from an operator or a script.
    TorchVariables,
}

impl Launcher {
    /// Whether it describes a rank by PyTorch's variables.
    pub fn is_torch(self) -> bool {
        matches!(self, Self::Torchrun | Self::TorchVariables)
    }

    /// The variables that say which rank of which job a process is.
    fn identity(&self) -> &[&'static str] {
        match self {
            Self::Manual | Self::Ours => &[RANK, SIZE, LAUNCHER],
            Self::Torchrun | Self::TorchVariables => &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
            Self::Pmix => &["PMIX_NAMESPACE", "PMIX_RANK"],
            Self::PmiDescriptor => &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
            Self::PmiPort => &["PMI_PORT", "PMI_ID"],
            Self::Unsupported(name) => std::slice::from_ref(name),
            Self::Slurm => &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"],
        }
    }

    /// Whether `program` is this launcher's per-host daemon. A daemon on a remote host has no
    /// launcher's variables itself, but passes those of the launch command on to its ranks.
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
    /// Empty if they cannot be read.
    pub variables: Variables,
    /// The variables' names, in environment order. Launchers and `env` append theirs, but a shell
    /// reorders them.
    pub names: Vec<String>,
}

impl Process {
    /// Whether this process differs from `variables` in any variable that identifies a rank of
    /// `launcher`.
    pub fn lacks(&self, launcher: Launcher, variables: &Variables) -> bool {
        launcher.identity().iter().any(|&name| self.variables.get(name) != variables.get(name))
    }

    /// Whether our variables are known to have been added after Slurm's and MPI's.
    fn has_ours_last(&self) -> bool {
        let is_launchers = |name: &str| LAUNCHER_PREFIXES.iter().any(|it| name.starts_with(it));
        self.names.iter().rev().take_while(|it| !is_launchers(it)).any(|it| it == SIZE)
    }

    /// Whether PyTorch's variables are known to have been set before those of `launcher`.
    fn has_torch_variables_before(&self, launcher: Launcher) -> bool {
        let earlier = || self.names.iter().take_while(|it| !launcher.identity().contains(&&***it));
        TORCH_VARIABLES.iter().all(|name| earlier().any(|it| it == name))
    }
}

/// The `/proc` directory names of this process and its visible ancestors, nearest first.
pub fn ancestry() -> impl Iterator<Item = String> {
    let parent = |id: &String| procfs::status(id, "PPid").filter(|parent| parent != "0");
    std::iter::successors(Some("self".into()), parent).take(MAX_ANCESTORS)
}

/// This process and its ancestors, nearest first.
pub fn ancestors() -> Vec<Process> {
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

/// Returns the innermost of `launchers`, which must not be empty, and those known to enclose it.
pub fn innermost(
    launchers: &[Launcher],
    variables: &Variables,
    ancestors: &[Process],
    size: impl Fn(Launcher) -> Option<usize>,
) -> (Launcher, Vec<Launcher>) {
    let is_single = |it| size(it) == Some(1);
    let lacked_by = |process: &Process| {
        Vec::from_iter(launchers.iter().copied().filter(|&it| process.lacks(it, variables)))
    };
    // A process that sets its title overwrites its own `/proc/PID/environ`.
    let is_blank = ancestors.first().is_some_and(|own| lacked_by(own) == launchers);
    let boundary =
        (is_blank.into()..ancestors.len()).find(|&at| !lacked_by(&ancestors[at]).is_empty());
    let (inside, outside) = ancestors.split_at(boundary.unwrap_or(ancestors.len()));
    let program = outside.first().map_or("", |it| &it.program);
    let inner = outside.first().map_or(launchers.to_vec(), lacked_by);

    // Several launchers' variables can disappear at the same ancestor: at a daemon, or where a
    // wrapper script set variables and then called exec. A daemon that mpiexec started locally does
    // have the variables that it passes on.
    let is_remote = !outside.iter().any(|it| it.program.starts_with("mpi"));
    let task = inside.last();
    // Assume that a wrapper script set the `TENSORLANE_` variables, unless they describe a world of
    // one that a remote daemon may have passed on to every rank.
    let may_be_inherited =
        is_single(Launcher::Manual) && is_remote && !task.is_some_and(Process::has_ours_last);
    let nearest = inner.iter().copied().min_by_key(|&it| {
        let is_set_by_wrapper = it == Launcher::Manual && !may_be_inherited;
        (!is_set_by_wrapper, !it.has_daemon(program), it)
    });
    let nearest = nearest.unwrap_or(launchers[0]);
    let has_torch_variables = inner.contains(&Launcher::TorchVariables);
    let is_torch_inherited = nearest.has_daemon(program)
        && is_remote
        && task.is_some_and(|it| it.has_torch_variables_before(nearest));
    let is_part_of_larger_job = size(Launcher::TorchVariables) > size(nearest).max(Some(1));
    let chosen = match nearest {
        // A wrapper translated the launcher's variables into PyTorch's. That cannot be so if they
        // would make a non-zero rank a world of one.
        Launcher::Unsupported(name)
            if has_torch_variables
                && (!is_single(Launcher::TorchVariables) || variables[name] == "0") =>
        {
            Launcher::TorchVariables
        }
        // A launcher with a single task only starts a rank that the user's variables describe.
        _ if is_single(nearest) && launchers.contains(&Launcher::Manual) => Launcher::Manual,
        _ if is_single(nearest) && has_torch_variables => Launcher::TorchVariables,
        Launcher::Manual => nearest,
        // A wrapper has made the launcher's tasks ranks of a larger job.
        _ if has_torch_variables && is_part_of_larger_job && !is_torch_inherited => {
            Launcher::TorchVariables
        }
        _ => nearest,
    };
    // A torchrun started under the daemon would be among the ancestors, and a wrapper would not
    // describe a single rank, so in those cases the daemon passed the variables on from outside.
    let is_passed_on = |it| {
        chosen.has_daemon(program)
            && (it == Launcher::Torchrun
                || (it == Launcher::TorchVariables && (is_single(it) || is_torch_inherited)))
    };
    let is_outer = |&it: &Launcher| it != chosen && (!inner.contains(&it) || is_passed_on(it));
    (chosen, launchers.iter().copied().filter(is_outer).collect())
}
