//! Which job and task each rank is.

use std::str::FromStr;

use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_tensor::DeviceName;

/// Jobs and their numbers of tasks, as `ps=1,worker=2`. Ranks take the tasks in that order. By
/// default every rank is a task of `worker`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Jobs(Vec<(String, u32)>);

impl FromStr for Jobs {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut jobs: Vec<(String, u32)> = Vec::new();
        for part in text.split(',').map(str::trim) {
            let job = |(name, tasks): (&str, &str)| {
                let parsed = format!("/job:{}", name.trim()).parse::<DeviceName>().ok()?.job;
                Some((
                    parsed.filter(|it| it == name.trim())?,
                    tasks.trim().parse().ok().filter(|&it| it > 0)?,
                ))
            };
            let wrong = || {
                error!(
                    InvalidArgument,
                    "'{part}' is not a job and its number of tasks, like worker=2"
                )
            };
            let (name, tasks) = part.split_once('=').and_then(job).ok_or_else(wrong)?;
            ensure!(
                jobs.iter().all(|it| it.0 != name),
                InvalidArgument,
                "the job '{name}' is given twice"
            );
            jobs.push((name, tasks));
        }
        Ok(Self(jobs))
    }
}

impl Jobs {
    /// The total number of tasks. `None` for the default, which fits any number of ranks.
    pub fn ranks(&self) -> Option<usize> {
        (!self.0.is_empty()).then(|| self.0.iter().map(|it| it.1 as usize).sum())
    }

    /// The CPU device name of each rank.
    pub(crate) fn devices(&self, ranks: usize) -> Result<Vec<DeviceName>> {
        let Some(tasks) = self.ranks() else {
            return Ok((0..ranks).map(tensorlane_rendezvous_rdma::Device::name_of).collect());
        };
        ensure!(
            tasks == ranks,
            InvalidArgument,
            "the jobs have {tasks} tasks, but there are {ranks} ranks"
        );
        Ok(self
            .0
            .iter()
            .flat_map(|(job, tasks)| (0..*tasks).map(|task| DeviceName::cpu(job, task)))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_the_tasks_in_order_and_nonsense_is_refused() {
        let jobs: Jobs = "ps=1, worker = 2".parse().unwrap();
        let names =
            [("ps", 0), ("worker", 0), ("worker", 1)].map(|(job, task)| DeviceName::cpu(job, task));
        assert_eq!(jobs.devices(3), Ok(names.into()));
        assert!(jobs.devices(2).is_err());
        for text in ["", "ps", "ps=0", "ps=-1", "a=1,a=2", "a/task:1=1", "*=1", "1a=1"] {
            assert!(text.parse::<Jobs>().is_err(), "{text}");
        }
    }
}
