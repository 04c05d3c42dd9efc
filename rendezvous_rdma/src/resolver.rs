//! Which task a device belongs to, and what is known of it. The caller does the asking.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Rank, Result, ensure, error};
use tensorlane_tensor::DeviceName;
use tensorlane_topology::Locality;

const JOB: &str = "worker";

/// Somewhere that a node can run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// The rank whose CPU it is.
    pub rank: Rank,
    /// Tells that rank's process from any earlier or later one.
    pub incarnation: u64,
    /// Where it is.
    pub locality: Arc<Locality>,
    /// Whether the rank has a GPU too, and a driver for it.
    pub has_gpu: bool,
}

impl Device {
    /// The whole name of a rank's device.
    pub fn name_of(rank: Rank) -> DeviceName {
        DeviceName::cpu(JOB, rank as u32)
    }

    pub(crate) fn emit(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a device serialises")
    }
}

pub struct Resolver {
    /// By rank.
    incarnations: Vec<u64>,
    known: HashMap<Rank, Device>,
}

impl Resolver {
    pub fn new(incarnations: Vec<u64>) -> Self {
        Self { incarnations, known: HashMap::default() }
    }

    pub fn describe(&self, rank: Rank, incarnation: u64, locality: Locality) -> Device {
        let has_gpu = locality.gpu.is_some() && tensorlane_gpu::has_driver();
        Device { rank, incarnation, locality: locality.into(), has_gpu }
    }

    /// The rank that has the device `name`, which must give a task.
    pub fn find(&self, name: &DeviceName) -> Result<Rank> {
        let last = self.incarnations.len() - 1;
        let rank = name.task.map(|task| task as Rank);
        rank.filter(|&rank| rank <= last && name.matches(&Device::name_of(rank))).ok_or_else(|| {
            let first = Device::name_of(0);
            let last = Device::name_of(last);
            error!(NotFound, "there is no device {name}; the job's are {first} to {last}")
        })
    }

    pub fn get(&self, rank: Rank) -> Option<&Device> {
        self.known.get(&rank)
    }

    /// Keeps what `rank` has said of itself.
    pub fn learn(&mut self, rank: Rank, answer: &[u8]) -> Result<Device> {
        let device = postcard::from_bytes::<Device>(answer).ok().filter(|it| it.rank == rank);
        let device = device.ok_or_else(|| error!(Internal, "rank {rank}'s answer is malformed"))?;
        // An attached process is asked each time, so that nothing is kept of those that have gone.
        if rank < self.incarnations.len() {
            self.check(rank, device.incarnation)?;
            self.known.insert(rank, device.clone());
        }
        Ok(device)
    }

    /// Another process is now `rank`, and may be somewhere else.
    pub fn replace(&mut self, rank: Rank, incarnation: u64) {
        self.incarnations[rank] = incarnation;
        self.known.remove(&rank);
    }

    pub fn check(&self, rank: Rank, incarnation: u64) -> Result<()> {
        let is_current = self.incarnations.get(rank) == Some(&incarnation);
        let name = || Device::name_of(rank);
        ensure!(is_current, FailedPrecondition, "{} is stale: rank {rank} has restarted", name());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_task_is_told_the_known_ones() {
        let find = |name: &str| Resolver::new(vec![7; 3]).find(&name.parse().unwrap());
        assert_eq!([find("/task:2"), find("/job:worker/task:0/cpu:0")], [Ok(2), Ok(0)]);
        for name in ["/task:3", "/job:ps/task:0", "/task:1/gpu:0", "/job:worker"] {
            let error = find(name).unwrap_err().to_string();
            assert!(
                error.contains("task:0/device:CPU:0 to /job:worker/replica:0/task:2/"),
                "{error}"
            );
        }
    }

    /// F15.
    #[test]
    fn a_device_of_an_earlier_incarnation_is_refused_and_not_kept() {
        let mut now = Resolver::new(vec![1, 3]);
        let [old, new] = [2, 3].map(|it| now.describe(1, it, Locality::default()));
        assert!(now.learn(1, &old.emit()).unwrap_err().to_string().contains("stale"));
        assert!(now.learn(0, &new.emit()).is_err() && now.get(0).or(now.get(1)).is_none());
        assert_eq!(now.learn(1, &new.emit()).ok().as_ref(), now.get(1));
        now.replace(1, 4);
        assert_eq!(now.get(1), None);
    }
}
