//! Blocks of a GPU's arena that other libraries are using, on streams that we do not know.
//!
//! When such a library lets go, its kernels may still be queued. So the block is kept until an event
//! behind all streams has passed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::Result;
use tensorlane_gpu::{CudaEvent, Gpu, GpuBuffer};
use tensorlane_os::Origin;

/// The exported blocks of one arena.
pub struct GpuExports {
    origin: Origin,
    /// A drop takes this under its interpreter's lock, so the driver is never called with it held.
    blocks: Mutex<Blocks>,
    awaiting_event: Mutex<VecDeque<(CudaEvent, Vec<GpuBuffer>)>>,
}

#[derive(Default)]
struct Blocks {
    /// By address.
    in_use: BTreeMap<u64, GpuBuffer>,
    /// Those that have no event yet. A drop makes no call of the driver's, since it may come at any time.
    returned: Vec<GpuBuffer>,
}

/// Keeps a block for another library.
pub struct GpuExport {
    address: u64,
    exports: Arc<GpuExports>,
}

impl GpuExports {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            origin: Origin::here(),
            blocks: Mutex::default(),
            awaiting_event: Mutex::default(),
        })
    }

    /// Takes a whole block that nothing else will write to.
    pub fn add(self: &Arc<Self>, block: GpuBuffer) -> GpuExport {
        let address = block.address();
        self.blocks.lock().in_use.insert(address, block);
        GpuExport { address, exports: self.clone() }
    }

    /// The part of an exported block that has the same addresses as `borrowed`.
    pub(crate) fn find(&self, borrowed: &GpuBuffer) -> Option<GpuBuffer> {
        let blocks = self.blocks.lock();
        let (address, block) = blocks.in_use.range(..=borrowed.address()).next_back()?;
        let start = (borrowed.address() - address) as usize;
        block.slice(start..start.checked_add(borrowed.len())?).ok()
    }

    /// Drops the returned blocks that no kernel can be using, and says whether any are left.
    pub(crate) fn sweep(&self, gpu: &Arc<Gpu>) -> Result<bool> {
        let mut awaiting_event = self.awaiting_event.lock();
        let returned = std::mem::take(&mut self.blocks.lock().returned);
        if !returned.is_empty() {
            match gpu.record_all_streams() {
                Ok(event) => awaiting_event.extend(event.zip(Some(returned))),
                Err(error) => {
                    self.blocks.lock().returned.extend(returned);
                    return Err(error);
                }
            }
        }
        while awaiting_event.front().map_or(Ok(false), |it| it.0.is_complete())? {
            awaiting_event.pop_front();
        }
        Ok(!awaiting_event.is_empty())
    }
}

impl GpuExport {
    /// The block's `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for GpuExport {
    fn drop(&mut self) {
        if !self.exports.origin.is_inherited() {
            let mut blocks = self.exports.blocks.lock();
            let block = blocks.in_use.remove(&self.address);
            blocks.returned.extend(block);
        }
    }
}
