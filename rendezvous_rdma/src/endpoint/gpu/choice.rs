//! Which GPU is a rank's: the one that its program uses, as far as that can be told.

use tensorlane_base::{Result, Settings, error};
use tensorlane_topology::Host;

/// What a rank knows of its GPU when it joins.
#[derive(Default)]
pub struct GpuChoice {
    /// The ordinal in the settings, which nothing overrides.
    setting: Option<usize>,
    /// The ordinal that the program seems to use. Past the last GPU it wraps around.
    hint: Option<usize>,
    /// The PCI address in its share of the host.
    address: Option<String>,
    /// Its place among its host's ranks.
    place: usize,
}

impl GpuChoice {
    /// Leaves only the program's GPU in the host's allowance, so that cores, memory and NICs follow it.
    pub fn narrow(host: &mut Host, settings: &Settings) -> Self {
        let current = tensorlane_gpu::current_gpu();
        let hint = current.or(settings.local_rank);
        let gpus = &mut host.allowance.gpus;
        // Only the driver knows MIG devices, and the UUIDs of idle GPUs. Starting it breaks `fork`, so it
        // is not asked without need.
        let listed = settings.visible_gpus.as_deref().unwrap_or_default();
        let has_unknown = listed
            .get(gpus.len())
            .is_some_and(|it| it.starts_with("MIG-") || it.starts_with("GPU-"));
        if (has_unknown || current.is_some()) && !host.machine.gpus.is_empty() {
            *gpus = tensorlane_gpu::visible_gpus().unwrap_or_default();
        }
        let ordinal = settings.gpu.or(hint.and_then(|it| it.checked_rem(gpus.len())));
        if let Some(ordinal) = ordinal {
            *gpus = Vec::from_iter(gpus.get(ordinal).cloned());
        }
        Self { setting: settings.gpu, hint, ..Self::default() }
    }

    /// Takes note of the rank's share, and gives its GPU's address. Where hwloc sees no GPU, as in some
    /// sandboxes, a host's ranks take the driver's in turn.
    pub fn settle(&mut self, host: &Host, share: Option<String>, place: usize) -> Option<String> {
        self.place = place;
        self.address = share;
        if host.machine.gpus.is_empty() {
            let all = tensorlane_gpu::visible_gpus().ok()?;
            let turn = self.hint.unwrap_or(place).checked_rem(all.len())?;
            self.hint = Some(turn);
            self.address = all.get(self.setting.unwrap_or(turn)).cloned();
        }
        self.address.clone()
    }

    /// The ordinal to open. A program may have chosen its GPU only after joining.
    pub fn ordinal(&self) -> Result<usize> {
        let all = tensorlane_gpu::visible_gpus()?;
        let of_share = || {
            let address = self.address.as_ref()?;
            // CUDA numbers GPUs of different models fastest first, and topology by address.
            let is_only = all.iter().filter(|&it| it == address).count() == 1;
            let found = all.iter().position(|it| it == address).filter(|_| is_only);
            Some(found.unwrap_or(self.place))
        };
        let wrapped = || self.hint.or_else(of_share)?.checked_rem(all.len());
        self.setting.or_else(tensorlane_gpu::current_gpu).or_else(wrapped).ok_or_else(|| {
            error!(
                FailedPrecondition,
                "it was given none; see `tensorlane topo`, and CUDA_VISIBLE_DEVICES"
            )
        })
    }
}
