//! The op that resolves a remote call's target string to a device index.

use tensorlane_base::Result;
use tensorlane_graph::{Node, ops};
use tensorlane_kernels::Kernel;
use tensorlane_tensor::{Allocator, DeviceName, Tensor};

pub struct Target {
    caller: DeviceName,
    devices: Vec<DeviceName>,
}

impl Target {
    pub fn of(node: &Node) -> Result<Self> {
        let devices = node.attrs.get::<Vec<&str>>("devices")?.into_iter().map(str::parse);
        Ok(Self { caller: node.device.clone(), devices: devices.collect::<Result<_>>()? })
    }
}

impl Kernel for Target {
    fn run(
        &self,
        inputs: &mut [Tensor],
        _: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        let index = ops::find_target(&inputs[0], &self.caller, &self.devices)?;
        outputs.push(Tensor::scalar(index as i32));
        Ok(())
    }

    fn cost(&self, _: &[Tensor]) -> u64 {
        500 + 20 * self.devices.len() as u64
    }
}
