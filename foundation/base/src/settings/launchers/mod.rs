//! Recognising launchers by the variables that they set.

mod nesting;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub use self::nesting::ancestry;
use self::nesting::{Launcher, TORCH_VARIABLES, innermost};
pub(super) use self::nesting::{Process, ancestors};
use super::job::{Exchange, Job, Meeting, PmiServer, host_and_port};
use super::names::{ADDR, MAX_RANKS, RANK, SECRET, SHARED_DIR, SIZE};
use super::values::{parse_number, within};
use crate::{Context, Error, Result, error};

/// Slurm numbers its batch, external and interactive steps from here. They are not parallel jobs.
const SPECIAL_STEPS: usize = 0xffff_fff0;
/// torchrun's default, for a script that gives `MASTER_ADDR` alone.
const MASTER_PORT: usize = 29500;

/// The rank variables of launchers that we cannot bootstrap from, unless they also offer PMI-1 or
/// PMIx: Cray's PALS and ALPS, Flux, IBM's jsrun and POE, and MVAPICH's mpirun_rsh.
const UNSUPPORTED: [&str; 7] = [
    "PALS_RANKID",
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
    "JSM_NAMESPACE_RANK",
    "MP_CHILD",
    "MV2_COMM_WORLD_RANK",
    "MPIRUN_RANK",
];

/// Variables that suggest a job of several ranks but are not enough to join it, each with the least
/// value that counts.
const JOB_HINTS: [(&str, usize); 16] = [
    ("PMIX_RANK", 0),
    ("OMPI_COMM_WORLD_SIZE", 2),
    ("OMPI_COMM_WORLD_RANK", 0),
    ("PMI_SIZE", 2),
    ("PMI_RANK", 0),
    ("PMI_ID", 0),
    ("PMI_CONTROL_PORT", 0),
    ("MPI_LOCALNRANKS", 2),
    ("WORLD_SIZE", 2),
    ("RANK", 0),
    ("LOCAL_WORLD_SIZE", 2),
    ("LOCAL_RANK", 1),
    ("HOROVOD_SIZE", 2),
    ("HOROVOD_RANK", 0),
    ("SLURM_PROCID", 1),
    ("PALS_LOCAL_RANKID", 0),
];

/// Rank variables, each with its size variable. A size of 1 means that the rank is alone.
const SIZES: [(&str, &str); 7] = [
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
];

/// What a process can see of how it was started.
pub(super) struct LaunchEnvironment<'a> {
    pub variables: &'a BTreeMap<String, String>,
    /// The job that the `TENSORLANE_` variables describe, if any.
    pub ours: Option<Job>,
    /// The value of [`SHARED_DIR`].
    pub folder: Option<PathBuf>,
    pub names_interface: bool,
    pub has_terminal: &'a dyn Fn() -> bool,
    /// This process and its ancestors, nearest first.
    pub ancestors: &'a dyn Fn() -> Vec<Process>,
}

/// The outcome of [`LaunchEnvironment::detect`].
#[derive(Default)]
pub(super) struct Detected {
    pub job: Option<Job>,
    /// See [`Settings::inherits_torch_rank`](super::Settings::inherits_torch_rank).
    pub inherits_torch_rank: bool,
}

impl LaunchEnvironment<'_> {
    /// Finds this process's job. Launchers can be nested, as mpirun is in a Slurm allocation, and a
    /// rank then has the variables of both. The innermost launcher defines the job.
    pub fn detect(&self) -> Detected {
        let launchers = self.launchers();
        let (launcher, outer) = match launchers[..] {
            [] => {
                return Detected {
                    job: self.incomplete_launcher().map(impossible),
                    ..Detected::default()
                };
            }
            [only] => (only, Vec::new()),
            _ => {
                let size = |it| self.job(it).ok()?.size;
                innermost(&launchers, self.variables, &(self.ancestors)(), size)
            }
        };
        let job = self.job(launcher).unwrap_or_else(impossible);
        let may_be_single = job.size.is_none_or(|size| size == 1) && launcher != Launcher::Manual;
        let not_alone =
            may_be_single.then(|| self.incomplete_launcher_inside(launcher, launchers.len() > 1));
        Detected {
            job: Some(Job { not_alone: not_alone.flatten(), ..job }),
            inherits_torch_rank: outer.iter().any(|it| it.is_torch()),
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    fn has(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    fn text(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| error!(InvalidArgument, "the launcher has not set {name}"))
    }

    fn number(&self, name: &str, least: usize, most: usize) -> Result<usize> {
        let text = self.text(name)?;
        within(parse_number, least..=most)(text).context(|| format!("{name}={text}"))
    }

    /// The launchers whose variables are set.
    fn launchers(&self) -> Vec<Launcher> {
        let mut found = Vec::from_iter(self.ours.as_ref().map(|job| match job.launcher {
            Some(_) => Launcher::Ours,
            None => Launcher::Manual,
        }));
        if TORCH_VARIABLES.iter().all(|name| self.has(name)) {
            let is_torchrun = self.has("TORCHELASTIC_RUN_ID");
            found.push(if is_torchrun { Launcher::Torchrun } else { Launcher::TorchVariables });
        }
        let is_slurms_pmi = self.has("PMI_JOBID")
            && self.has("SLURM_STEP_NUM_TASKS")
            && !self.has("MPI_LOCALNRANKS");
        let is_pmix =
            self.has("PMIX_NAMESPACE") && !self.has_slurms_pmix() && !self.is_mpi_singleton();
        let others = [
            (Launcher::Pmix, is_pmix),
            (Launcher::PmiDescriptor, self.has("PMI_FD") && !is_slurms_pmi),
            (Launcher::PmiPort, self.has("PMI_PORT")),
            (Launcher::Slurm, self.has("SLURM_STEP_NUM_TASKS") && !self.is_in_slurms_shell()),
        ];
        found.extend(others.into_iter().filter(|it| it.1).map(|it| it.0));
        let unsupported = UNSUPPORTED.into_iter().filter(|name| self.hints_at_job(name, 0));
        found.extend(unsupported.map(Launcher::Unsupported));
        found
    }

    fn has_slurms_pmix(&self) -> bool {
        self.has("SLURM_STEP_NUM_TASKS")
            && self.get("PMIX_NAMESPACE").is_some_and(|it| it.starts_with("slurm."))
    }

    /// Whether Open MPI 4 set the PMIx variables itself, as `MPI_Init` does in a process that no
    /// launcher started. Only its namespaces are plain numbers.
    fn is_mpi_singleton(&self) -> bool {
        self.get("OMPI_MCA_ess") == Some("singleton")
            && self.number("PMIX_NAMESPACE", 0, usize::MAX).is_ok()
    }

    /// Whether this process is in a batch script or an interactive shell, not in a parallel step.
    fn is_in_slurms_shell(&self) -> bool {
        // Under `srun --pty` only one task runs the shell. Steps started from that shell inherit
        // `SLURM_PTY_PORT` but have no terminal.
        let is_task = self.number("SLURM_TASK_PID", 0, usize::MAX) == Ok(std::process::id() as _);
        let is_pty = self.has("SLURM_PTY_PORT") && !is_task && (self.has_terminal)();
        self.has("SLURM_STEP_NUM_TASKS")
            && (is_pty || self.number("SLURM_STEP_ID", SPECIAL_STEPS, usize::MAX).is_ok())
    }

    /// Whether the variable suggests a job of several ranks: its value is at least `least`, and its
    /// size variable is not 1.
    fn hints_at_job(&self, name: &str, least: usize) -> bool {
        let value = self.get(name).and_then(|it| it.split(',').next()?.parse::<usize>().ok());
        let is_alone =
            SIZES.iter().any(|&(rank, size)| rank == name && self.get(size) == Some("1"));
        value.is_some_and(|it| it >= least) && !is_alone
    }

    /// The error for a process that has only some of a launcher's variables.
    fn incomplete_launcher(&self) -> Option<Error> {
        let is_explained = |name: &str| {
            let is_slurms = ["SLURM_", "PMI", "PALS_"].iter().any(|it| name.starts_with(it));
            (is_slurms && self.is_in_slurms_shell())
                || (name == "PMIX_RANK" && self.is_mpi_singleton())
        };
        let mut hints =
            JOB_HINTS.into_iter().filter(|&(name, least)| self.hints_at_job(name, least));
        hints.find(|it| !is_explained(it.0)).map(|it| self.unsupported(it.0))
    }

    /// As [`Self::incomplete_launcher`], counting only variables that were set inside `launcher`.
    fn incomplete_launcher_inside(&self, launcher: Launcher, is_nested: bool) -> Option<Error> {
        let is_torch = launcher.is_torch();
        let counts =
            |name: &str| name != "PMI_CONTROL_PORT" && !(is_torch && name.starts_with("LOCAL_"));
        let mut hints = (JOB_HINTS.into_iter())
            .filter(|&(name, least)| counts(name) && self.hints_at_job(name, least.max(1)))
            .peekable();
        hints.peek()?;
        let launcher_process = self.launcher_process(launcher);
        // A launcher's daemon passes on an outer launcher's variables without having them in its
        // own environment, so comparing with it proves nothing.
        if is_nested && launcher_process.as_ref().is_none_or(|it| launcher.has_daemon(&it.program))
        {
            return None;
        }
        let outside = launcher_process.map(|it| it.variables).unwrap_or_default();
        hints
            .find(|it| outside.get(it.0) != self.variables.get(it.0))
            .map(|it| self.unsupported(it.0))
    }

    /// The process that started this rank: the nearest ancestor without this rank's values of
    /// `launcher`'s variables.
    fn launcher_process(&self, launcher: Launcher) -> Option<Process> {
        (self.ancestors)().into_iter().skip(1).find(|it| it.lacks(launcher, self.variables))
    }

    fn unsupported(&self, name: &str) -> Error {
        error!(
            FailedPrecondition,
            "{name}={} says that a launcher started this process, but not how to reach its other \
             ranks; give every rank RANK, WORLD_SIZE and MASTER_ADDR, or {RANK}, {SIZE}, {ADDR} and \
             {SECRET}. To run alone, set {RANK}=0 and {SIZE}=1",
            self.get(name).unwrap_or_default()
        )
    }

    fn job(&self, launcher: Launcher) -> Result<Job> {
        match launcher {
            Launcher::Manual | Launcher::Ours => {
                self.ours.clone().ok_or_else(|| error!(Internal, "{RANK} is not set"))
            }
            Launcher::Torchrun | Launcher::TorchVariables => self.torch(),
            Launcher::Pmix => self.pmix(),
            Launcher::PmiDescriptor => {
                let descriptor = self.number("PMI_FD", 3, i32::MAX as usize)? as i32;
                let exchange = Exchange::Pmi(PmiServer::Descriptor(descriptor));
                self.sized(exchange, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"])
            }
            Launcher::PmiPort => {
                let server = PmiServer::Port {
                    address: self.text("PMI_PORT")?.into(),
                    id: self.number("PMI_ID", 0, MAX_RANKS - 1).context(|| "PMI_PORT is set")?,
                    local_size: self.number("MPI_LOCALNRANKS", 1, MAX_RANKS).unwrap_or(0),
                };
                self.without_size(Exchange::Pmi(server), "PMI_ID")
            }
            Launcher::Slurm => self.slurm(),
            Launcher::Unsupported(name) => Err(self.unsupported(name)),
        }
    }

    /// Builds the job from the named variables: its rank, its size, and its ranks on this host.
    fn sized(&self, exchange: Exchange, [rank, size, local_size]: [&str; 3]) -> Result<Job> {
        let size = self.number(size, 1, MAX_RANKS)?;
        let rank = self.number(rank, 0, size - 1)?;
        // For several hosts Slurm gives a list, such as `2(x3)`.
        let on_one_host = self.number(local_size, size, size).is_ok();
        let meeting = Meeting::Launched { exchange, on_one_host };
        Ok(Job::new(rank, Some(size), meeting))
    }

    fn without_size(&self, exchange: Exchange, rank: &str) -> Result<Job> {
        let rank = self.number(rank, 0, MAX_RANKS - 1)?;
        let meeting = Meeting::Launched { exchange, on_one_host: false };
        Ok(Job::new(rank, None, meeting))
    }

    /// Bootstraps a single-host job over a Unix socket, which leaves the launcher's channel to MPI.
    /// This is skipped if an interface is named, since the ranks may then be in different network
    /// namespaces.
    fn locally_if_possible(&self, mut job: Job, name: String) -> Job {
        if let Meeting::Launched { exchange, on_one_host: true } = &mut job.meeting
            && !self.names_interface
        {
            *exchange = Exchange::Local(name);
        }
        job
    }

    fn torch(&self) -> Result<Job> {
        let port = match self.has("MASTER_PORT") {
            true => self.number("MASTER_PORT", 1, u16::MAX.into())?,
            false => MASTER_PORT,
        };
        let master = self.text("MASTER_ADDR")?;
        let exchange = Exchange::TcpStore {
            address: host_and_port(master, port as u16),
            is_agents: self.get("TORCHELASTIC_USE_AGENT_STORE") == Some("True"),
        };
        // Only a numeric loopback address proves that the job is on one host. Kubeflow gives
        // `localhost` to rank 0 of a job on several.
        let is_loopback = master.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let is_all_here = is_loopback && !self.has("LOCAL_WORLD_SIZE");
        let local_size = if is_all_here { "WORLD_SIZE" } else { "LOCAL_WORLD_SIZE" };
        self.sized(exchange, ["RANK", "WORLD_SIZE", local_size])
    }

    /// Open MPI 4's namespaces are small numbers, so the server's address is part of the name.
    fn pmix_job(&self) -> String {
        let server = self.variables.iter().find(|it| it.0.starts_with("PMIX_SERVER_URI"));
        let namespace = self.get("PMIX_NAMESPACE").unwrap_or_default();
        format!("{namespace} {}", server.map_or("", |it| it.1))
    }

    fn pmix_exchange(&self) -> Exchange {
        let major = self.get("PMIX_VERSION").and_then(|it| it.split('.').next()?.parse().ok());
        Exchange::Pmix { job: self.pmix_job(), reconnects: major >= Some(5u32) }
    }

    fn pmix(&self) -> Result<Job> {
        const OMPI_SIZE: &str = "OMPI_COMM_WORLD_SIZE";
        // prterun does not set this variable, so its value may be that of an enclosing mpirun.
        let is_inherited = || {
            let launcher = self.launcher_process(Launcher::Pmix);
            launcher.is_some_and(|it| it.variables.get(OMPI_SIZE) == self.variables.get(OMPI_SIZE))
        };
        if !self.has(OMPI_SIZE) || is_inherited() {
            return self.without_size(self.pmix_exchange(), "PMIX_RANK");
        }
        let names = ["PMIX_RANK", OMPI_SIZE, "OMPI_COMM_WORLD_LOCAL_SIZE"];
        Ok(self.locally_if_possible(self.sized(self.pmix_exchange(), names)?, self.pmix_job()))
    }

    /// Slurm's PMI-1 server accepts one `init` per task and one protocol version per host, so we
    /// leave it for MPI to use.
    fn slurm(&self) -> Result<Job> {
        let names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"];
        // Clusters can share home directories and reuse job numbers, so srun's port is part of the
        // name too.
        let job = self.number("SLURM_JOB_ID", 0, usize::MAX)?;
        let step = self.number("SLURM_STEP_ID", 0, usize::MAX)?;
        let port = self.number("SLURM_SRUN_COMM_PORT", 0, usize::MAX).unwrap_or(0);
        let name = format!("step-{job}.{step}-{port}");
        if self.has_slurms_pmix() {
            return Ok(self.locally_if_possible(self.sized(self.pmix_exchange(), names)?, name));
        }
        let is_one_host = self.get(names[1]) == self.get(names[2]);
        if self.has("PMI_FD") && is_one_host && !self.names_interface {
            return self.sized(Exchange::Local(name), names);
        }
        let home = self.get("HOME").map(|home| Path::new(home).join(".cache/tensorlane"));
        let folder = self.folder.clone().or(home).ok_or_else(|| {
            error!(InvalidArgument, "set {SHARED_DIR} to a folder that every host sees")
        })?;
        self.sized(Exchange::File(folder.join(name)), names)
    }
}

fn impossible(error: Error) -> Job {
    Job::new(0, None, Meeting::Impossible(error))
}
