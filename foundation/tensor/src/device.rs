//! TensorFlow's device names.

use std::fmt;
use std::str::FromStr;

use tensorlane_base::{Error, Result, error};

/// A device such as `/job:worker/replica:0/task:1/device:CPU:0`, or a pattern with parts left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceName {
    /// The job's name.
    pub job: Option<String>,
    /// The replica of the job.
    pub replica: Option<u32>,
    /// The task within the replica.
    pub task: Option<u32>,
    /// The type of device, such as `CPU`.
    pub kind: Option<String>,
    /// Which of the task's devices of that type.
    pub index: Option<u32>,
}

impl DeviceName {
    /// The full name of a task's CPU.
    pub fn cpu(job: &str, task: u32) -> Self {
        Self {
            job: Some(job.into()),
            replica: Some(0),
            task: Some(task),
            kind: Some("CPU".into()),
            index: Some(0),
        }
    }

    /// The GPU of the same task.
    #[must_use]
    pub fn gpu(&self) -> Self {
        Self { kind: Some("GPU".into()), index: Some(0), ..self.clone() }
    }

    /// Whether it names a GPU.
    pub fn is_gpu(&self) -> bool {
        self.kind.as_deref() == Some("GPU")
    }

    /// Whether `device` agrees with every part that this name specifies.
    pub fn matches(&self, device: &Self) -> bool {
        fn part<T: PartialEq>(pattern: &Option<T>, value: &Option<T>) -> bool {
            pattern.is_none() || pattern == value
        }
        part(&self.job, &device.job)
            && part(&self.replica, &device.replica)
            && part(&self.task, &device.task)
            && part(&self.kind, &device.kind)
            && part(&self.index, &device.index)
    }

    /// The name with the parts of both, or `None` if they conflict.
    pub fn merge(&self, other: &Self) -> Option<Self> {
        let merged = Self {
            job: self.job.clone().or_else(|| other.job.clone()),
            replica: self.replica.or(other.replica),
            task: self.task.or(other.task),
            kind: self.kind.clone().or_else(|| other.kind.clone()),
            index: self.index.or(other.index),
        };
        other.matches(&merged).then_some(merged)
    }

    /// Reads one part between slashes. `*` leaves a value open.
    fn set(&mut self, part: &str) -> Option<()> {
        let number =
            |text: &str| if text == "*" { Some(None) } else { text.parse().ok().map(Some) };
        let word = |text: &str| {
            let valid = text.starts_with(|c: char| c.is_ascii_alphabetic())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
            if text == "*" { Some(None) } else { valid.then(|| Some(text.to_owned())) }
        };
        match part.split_once(':')? {
            ("job", job) => self.job = word(job)?,
            ("replica", replica) => self.replica = number(replica)?,
            ("task", task) => self.task = number(task)?,
            ("device", device) => {
                let (kind, index) = device.split_once(':').unwrap_or((device, "*"));
                let old = matches!(kind, "cpu" | "gpu");
                self.kind = word(kind)?.map(|kind| if old { kind.to_uppercase() } else { kind });
                self.index = number(index)?;
            }
            ("cpu" | "CPU" | "gpu" | "GPU", _) => self.set(&format!("device:{part}"))?,
            _ => return None,
        }
        Some(())
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut name = Self::default();
        let parsed = text.split('/').filter(|part| !part.is_empty()).try_for_each(|p| name.set(p));
        parsed.map(|()| name).ok_or_else(|| {
            let example = Self::cpu("worker", 0);
            error!(InvalidArgument, "'{text}' is not a device name, or part of one, like {example}")
        })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(job) = &self.job {
            write!(f, "/job:{job}")?;
        }
        if let Some(replica) = self.replica {
            write!(f, "/replica:{replica}")?;
        }
        if let Some(task) = self.task {
            write!(f, "/task:{task}")?;
        }
        match (self.kind.as_deref(), self.index) {
            (None, None) => Ok(()),
            (Some(kind), None) => write!(f, "/device:{kind}:*"),
            (kind, Some(index)) => write!(f, "/device:{}:{index}", kind.unwrap_or("*")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> DeviceName {
        text.parse().unwrap()
    }

    #[test]
    fn whole_partial_and_old_names() {
        let whole = "/job:worker/replica:0/task:1/device:CPU:0";
        assert_eq!(name(whole), DeviceName::cpu("worker", 1));
        for (text, canonical) in [
            (whole, whole),
            ("", ""),
            ("/task:1", "/task:1"),
            ("/device:CPU:*", "/device:CPU:*"),
            ("/device:GPU", "/device:GPU:*"),
            ("/cpu:0", "/device:CPU:0"),
            ("GPU:1", "/device:GPU:1"),
            ("/job:ps/task:*/gpu:2", "/job:ps/device:GPU:2"),
            ("/task:2/job:w", "/job:w/task:2"),
        ] {
            assert_eq!(name(text).to_string(), canonical);
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["worker", "/task:-1", "/task:", "/job:1a", "/tpu:0", "/task:99999999999"] {
            assert!(text.parse::<DeviceName>().unwrap_err().to_string().contains(text));
        }
    }

    #[test]
    fn patterns_match_and_merge() {
        let device = DeviceName::cpu("worker", 1);
        assert!(name("").matches(&device) && name("/task:1/cpu:0").matches(&device));
        assert!(!name("/task:0").matches(&device) && !name("/gpu:0").matches(&device));
        assert_eq!(name("/task:1").merge(&name("/cpu:0")), Some(name("/task:1/cpu:0")));
        assert_eq!(name("/task:1").merge(&name("/task:0")), None);
    }
}
