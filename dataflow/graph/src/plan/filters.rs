//! TensorFlow's device filters, which restrict a session to some of the devices.

use tensorlane_base::{Context, Result};
use tensorlane_tensor::DeviceName;

/// Patterns such as `/job:ps`, of which a device must match one. With none, all devices pass.
#[derive(Clone, Debug, Default)]
pub struct DeviceFilters(Vec<DeviceName>);

impl DeviceFilters {
    /// Fails if one is not a device's name or part of one.
    pub fn parse(texts: &[String]) -> Result<Self> {
        let patterns = texts.iter().map(|text| text.parse()).collect::<Result<_>>();
        patterns.map(Self).context(|| "device_filters")
    }

    /// Whether the filters allow the device with this full name.
    pub fn admit(&self, device: &DeviceName) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(device))
    }

    /// Guesses which of `cpus` is the client's own task, as if each were a TensorFlow server. A
    /// client's filters usually name the parameter servers and its own task, and seldom another
    /// task by number.
    pub(super) fn home(&self, cpus: &[DeviceName]) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        let names = |it: &DeviceName, cpu: &DeviceName| {
            it.task.is_some() && (it.matches(cpu) || it.matches(&cpu.gpu()))
        };
        let passed = cpus.iter().enumerate().filter(|(_, cpu)| self.admit_task(cpu));
        let home = passed.min_by_key(|(_, cpu)| {
            (cpu.job.as_deref() == Some("ps"), !self.0.iter().any(|it| names(it, cpu)))
        });
        home.map(|(index, _)| index)
    }

    /// Whether the filters allow the CPU with this full name, or a GPU of the same task.
    pub fn admit_task(&self, cpu: &DeviceName) -> bool {
        self.admit(cpu) || self.admit(&cpu.gpu())
    }
}
