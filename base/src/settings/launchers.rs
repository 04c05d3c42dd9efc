//! Recognising mpirun, mpiexec and srun by the variables that they set.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::parse::{parse_number, within};
use super::{Job, MAX_RANKS, Meeting, SHARED_DIR};
use crate::{Context, Result, error};

/// Slurm numbers its batch, external and interactive steps from here. They are not parallel jobs.
const SPECIAL_STEPS: usize = 0xffff_fff0;

/// A launcher's way for one rank to tell the others something.
#[derive(Clone, Debug, PartialEq)]
pub enum Exchange {
    /// The PMIx library.
    Pmix,
    /// PMI-1, on this descriptor.
    Pmi(i32),
    /// None but a file that every host sees, which no other job would name.
    File(PathBuf),
    /// One that the program brings, such as PyTorch's store.
    Relay(Relay),
}

/// Is given some text on rank 0, and gives that text on every rank.
#[derive(Clone)]
pub struct Relay(pub Arc<dyn Fn(Option<String>) -> Result<String> + Send + Sync>);

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Relay")
    }
}

impl PartialEq for Relay {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// One launcher may run within another, as mpirun does in a Slurm allocation, and a rank then has the
/// variables of both. So the innermost is looked for first.
pub(super) fn detect(
    variables: &BTreeMap<String, String>,
    interface: Option<String>,
    folder: Option<PathBuf>,
    has_terminal: impl FnOnce() -> bool,
) -> Result<Option<Job>> {
    let get = |name: &str| variables.get(name).map(String::as_str);
    let number = |name: &str, least: usize, most: usize| {
        let text =
            get(name).ok_or_else(|| error!(InvalidArgument, "the launcher has not set {name}"))?;
        within(parse_number, least..=most)(text).context(|| format!("{name}={text}"))
    };
    let has_pmix = get("PMIX_NAMESPACE").is_some();
    // Under `srun --pty`, only one task has the shell from which this was started. Steps that are
    // started from that shell inherit the variable, but not the terminal.
    let is_task = number("SLURM_TASK_PID", 0, usize::MAX) == Ok(std::process::id() as usize);
    let is_in_shell = get("SLURM_PTY_PORT").is_some() && !is_task && has_terminal();
    let is_step = get("SLURM_STEP_NUM_TASKS").is_some()
        && !is_in_shell
        && number("SLURM_STEP_ID", 0, SPECIAL_STEPS - 1).is_ok();
    let slurm = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"];
    let (exchange, [rank, size, local_size]) = if has_pmix && get("OMPI_COMM_WORLD_SIZE").is_some()
    {
        (Exchange::Pmix, ["PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"])
    } else if get("PMI_FD").is_some() && !(is_in_shell && get("PMI_JOBID").is_some()) {
        let local_size =
            if get("MPI_LOCALNRANKS").is_some() { "MPI_LOCALNRANKS" } else { slurm[2] };
        let descriptor = number("PMI_FD", 3, i32::MAX as usize)? as i32;
        (Exchange::Pmi(descriptor), ["PMI_RANK", "PMI_SIZE", local_size])
    } else if !is_step {
        return Ok(None);
    } else if has_pmix {
        (Exchange::Pmix, slurm)
    } else {
        let home = get("HOME").map(|home| Path::new(home).join(".cache/tensorlane"));
        let folder = folder.or(home).ok_or_else(|| {
            error!(InvalidArgument, "set {SHARED_DIR} to a folder that every host sees")
        })?;
        // Clusters share homes and reuse job numbers, so srun's own port is in the name too.
        let parts = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"];
        let [job, step, port] = parts.map(|name| number(name, 0, usize::MAX));
        let name = format!("step-{}.{}-{}", job?, step?, port.unwrap_or(0));
        (Exchange::File(folder.join(name)), slurm)
    };
    let size = number(size, 1, MAX_RANKS)?;
    // For several hosts Slurm gives a list, such as `2(x3)`.
    let on_one_host = number(local_size, size, size).is_ok();
    let meeting = Meeting::Launched { exchange, on_one_host, interface };
    Ok(Some(Job { rank: number(rank, 0, size - 1)?, size, meeting, launcher: None }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "HOME=/h SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_SRUN_COMM_PORT=9 SLURM_PROCID=1 \
        SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)";
    const OPEN_MPI: &str =
        "PMIX_NAMESPACE=n PMIX_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=8";
    const TERMINAL: &str = "terminal";
    const HYDRA: &str = "PMI_FD=6 PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=1";

    fn found(parts: &[&str]) -> Result<Option<(usize, usize, Exchange, bool)>> {
        let pairs =
            parts.iter().flat_map(|it| it.split_whitespace()).flat_map(|it| it.split_once('='));
        let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Ok(detect(&variables, None, None, || parts.contains(&TERMINAL))?.map(|job| {
            match job.meeting {
                Meeting::Launched { exchange, on_one_host, .. } => {
                    (job.rank, job.size, exchange, on_one_host)
                }
                Meeting::Given { .. } => panic!(),
            }
        }))
    }

    #[test]
    fn the_innermost_launcher_is_the_one_that_counts() {
        let file = Exchange::File("/h/.cache/tensorlane/step-7.2-9".into());
        for (parts, expected) in [
            (&[STEP][..], (1, 4, file, false)),
            (&[STEP, "PMIX_NAMESPACE=n SLURM_PTY_PORT=5"], (1, 4, Exchange::Pmix, false)),
            (&[STEP, "PMIX_NAMESPACE=n"], (1, 4, Exchange::Pmix, false)),
            (&[STEP, "PMI_FD=9 PMI_RANK=1 PMI_SIZE=4", OPEN_MPI], (5, 8, Exchange::Pmix, true)),
            (&[STEP, "PMIX_NAMESPACE=n", HYDRA], (2, 3, Exchange::Pmi(6), false)),
        ] {
            assert_eq!(found(parts), Ok(Some(expected)), "{parts:?}");
        }
    }

    #[test]
    fn a_batch_script_or_an_interactive_shell_is_no_rank() {
        for parts in [
            &["SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"][..],
            &[STEP, "SLURM_STEP_ID=4294967290"],
            &[TERMINAL, STEP, "SLURM_PTY_PORT=5"],
            &[TERMINAL, STEP, "SLURM_PTY_PORT=5 PMI_JOBID=7.2 PMI_FD=9 PMI_RANK=0 PMI_SIZE=4"],
        ] {
            assert_eq!(found(parts), Ok(None), "{parts:?}");
        }
    }

    #[test]
    fn a_number_that_cannot_be_names_its_variable() {
        for wrong in ["PMI_RANK=3", "PMI_SIZE=0", "PMI_FD=1", "PMI_FD=x"] {
            assert!(found(&[HYDRA, wrong]).unwrap_err().to_string().starts_with(wrong));
        }
    }
}
