//! TensorFlow's device filters, which keep a session to some of the devices.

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

    /// Whether the device with this whole name passes.
    pub fn admit(&self, device: &DeviceName) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(device))
    }

    /// Which of `cpus` the client would be connected to, were each a server of TensorFlow's. A client
    /// passes the parameter servers and its own task, and seldom names another task by number.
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

    /// Whether the CPU with this whole name passes, or a GPU beside it would.
    pub fn admit_task(&self, cpu: &DeviceName) -> bool {
        self.admit(cpu) || self.admit(&cpu.gpu())
    }
}
