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

    /// Whether the CPU with this whole name passes, or a GPU beside it would.
    pub fn admit_task(&self, cpu: &DeviceName) -> bool {
        self.admit(cpu) || self.admit(&cpu.gpu())
    }
}
