//! A rank's GPU, and sending and receiving the tensors in its memory.

mod paths;
mod porters;
mod remote;
mod staging;

use std::sync::Arc;

use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait, ensure, error};
use tensorlane_gpu::{Gpu, GpuAllocator, GpuTensor};
use tensorlane_memory_registry::{Arena, DeviceArena};
use tensorlane_tensor::{Tensor, raw};

pub use self::paths::GpuPath;
use self::paths::Paths;
pub use self::porters::Porters;
use self::remote::Remote;
use super::Endpoint;
use super::conclude::{Tenure, conclude_with};
use crate::key::Key;
use crate::machine::Receipt;
use crate::machine::request::{Outcome, Owner, Want};
use crate::parcel::Header;

/// The GPU of a rank that is `place`-th on a host where hwloc sees none, as in some sandboxes.
pub(super) fn unlisted(place: usize) -> Option<String> {
    let all = tensorlane_gpu::visible_gpus().ok()?;
    all.iter().cycle().nth(place).cloned()
}

/// The GPU that a rank was given, and its memory.
pub struct LocalGpu {
    /// The GPU.
    pub device: Arc<Gpu>,
    /// Its own memory.
    pub arena: Arc<DeviceArena>,
    /// Host memory that it copies at full speed, and that peers can read.
    pub pinned: Arena,
    paths: Paths,
}

impl LocalGpu {
    /// How the last tensor came from the GPU of `owner`, and why by that path.
    pub fn path_from(&self, owner: Rank) -> Option<(GpuPath, String)> {
        self.paths.last_from(owner)
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        self.paths.counters()
    }

    pub(super) fn close(&self) {
        self.paths.clear();
        self.pinned.close();
        self.arena.close();
    }
}

/// A tensor that has been received, and that may still be on its sender's GPU.
pub struct Delivery(Whereabouts);

enum Whereabouts {
    Here(Tensor),
    There(Box<Remote>),
}

impl Delivery {
    /// The tensor, if it has come to this host already.
    #[inline]
    pub fn if_here(self) -> Result<Tensor, Self> {
        if let Whereabouts::Here(tensor) = self.0 { Ok(tensor) } else { Err(self) }
    }

    /// The tensor in host memory.
    #[inline]
    pub fn on_host(self, wait: Wait<'_>) -> Result<Tensor> {
        match self.0 {
            Whereabouts::Here(tensor) => Ok(tensor),
            Whereabouts::There(mut remote) => remote.read_to_host(wait),
        }
    }

    /// The tensor on this rank's GPU.
    pub fn on_gpu(self, gpu: &LocalGpu, wait: Wait<'_>) -> Result<GpuTensor> {
        let (dtype, dims) = match &self.0 {
            Whereabouts::Here(tensor) => (tensor.dtype(), tensor.shape()),
            Whereabouts::There(remote) => (remote.header.dtype, &*remote.header.shape),
        };
        let tensor = GpuTensor::new(dtype, dims, |len| gpu.arena.allocate_idle(len))?;
        self.fill(&tensor, gpu, wait).map(|()| tensor)
    }

    /// No kernel may be using `into`.
    fn fill(self, into: &GpuTensor, gpu: &LocalGpu, wait: Wait<'_>) -> Result<()> {
        match self.0 {
            Whereabouts::Here(tensor) => into.buffer().write(raw::buffer(&tensor)),
            Whereabouts::There(mut remote) => remote.read_to_gpu(into.buffer(), gpu, wait),
        }
    }
}

impl Endpoint {
    /// This rank's GPU, which is opened the first time.
    pub fn gpu(&self) -> Result<&LocalGpu> {
        self.check_origin()?;
        let open = || {
            let Some((address, place)) = &self.0.gpu_address else {
                tensorlane_gpu::visible_gpus()?;
                return Err(error!(
                    FailedPrecondition,
                    "it was given none; see `tensorlane topo`, and CUDA_VISIBLE_DEVICES"
                ));
            };
            let device = match Gpu::open(address) {
                // CUDA numbers GPUs of different models fastest first, and topology by address.
                Err(why) if why.kind() == ErrorKind::NotFound => {
                    Gpu::open(&unlisted(*place).ok_or(why)?)
                }
                opened => opened,
            }?;
            let main = &self.0.arena;
            let limit = self.settings().gpu_limit;
            let arena = DeviceArena::new(device.clone(), main.clone(), limit)?.into();
            Ok(LocalGpu { pinned: main.pinned(&device), device, arena, paths: Paths::default() })
        };
        let failed = |why: &Error| {
            why.clone().context(format_args!("rank {} has no GPU to use", self.rank()))
        };
        self.0.gpu.get_or_init(open).as_ref().map_err(failed)
    }

    pub(super) fn opened_gpu(&self) -> Option<&LocalGpu> {
        self.0.gpu.get()?.as_ref().ok()
    }

    /// Offers `tensor`, as it will be when the kernels launched so far have finished. Otherwise as
    /// [`send`](Self::send).
    pub fn send_gpu(&self, key: Key<'_>, tensor: &GpuTensor, wait: Wait<'_>) -> Result<()> {
        if key.peer == self.rank() || tensor.buffer().len() == 0 {
            return self.send(key, &tensor.download(self, wait)?, wait);
        }
        let attempt = || {
            let device = &self.gpu()?.device;
            let is_ours = Arc::ptr_eq(device, tensor.buffer().gpu());
            ensure!(is_ours, InvalidArgument, "the tensor is of another world");
            let written = device.mark()?;
            let mut state = self.lock()?;
            self.await_room(&mut state, key, wait)?;
            state.machine.send_gpu(key, tensor, written)
        };
        attempt().map_err(|error| self.send_error(key, error))
    }

    /// Waits for the next tensor under `key`, and brings it to this rank's GPU.
    pub fn recv_gpu(&self, key: Key<'_>, wait: Wait<'_>) -> Result<GpuTensor> {
        let attempt = || {
            let gpu = self.gpu()?;
            self.receive_and(key, None, wait, |delivery| delivery.on_gpu(gpu, wait))
        };
        attempt().map_err(|error| self.gpu_receive_error(key, error))
    }

    /// As [`recv_gpu`](Self::recv_gpu), into a tensor of the same dtype and shape. What else holds
    /// its memory must expect that.
    pub fn recv_gpu_into(&self, key: Key<'_>, into: &GpuTensor, wait: Wait<'_>) -> Result<()> {
        let attempt = || {
            let gpu = self.gpu()?;
            let is_ours = Arc::ptr_eq(&gpu.device, into.buffer().gpu());
            ensure!(is_ours, InvalidArgument, "the destination is of another world");
            gpu.device.finish(wait)?;
            let header = Header { dtype: into.dtype(), shape: into.shape().clone() };
            self.receive_and(key, Some(header.into()), wait, |it| it.fill(into, gpu, wait))
        };
        attempt().map_err(|error| self.gpu_receive_error(key, error))
    }

    fn gpu_receive_error(&self, key: Key<'_>, error: Error) -> Error {
        self.forget_the_departed();
        self.receive_error(key, error)
    }

    /// Unmaps the memory of the ranks whose connection has ended.
    fn forget_the_departed(&self) {
        let Some(gpu) = self.opened_gpu() else { return };
        let mut gone = gpu.paths.owners();
        let Ok(state) = self.lock() else { return };
        gone.retain(|&owner| state.machine.check_connected(owner).is_err());
        drop(state);
        gpu.paths.forget(|owner| gone.contains(&owner));
    }

    /// Waits for the next tensor under `key`, which stays for the next receive if `land` fails.
    fn receive_and<T>(
        &self,
        key: Key<'_>,
        header: Option<Box<Header>>,
        wait: Wait<'_>,
        land: impl FnOnce(Delivery) -> Result<T>,
    ) -> Result<T> {
        wait.check_cancel()?;
        let mut state = self.lock()?;
        let id = state.machine.receive(key, Want::Anywhere(header), Owner::Caller);
        let (outcome, receipt) = conclude_with(state, key, id, wait, Tenure::Given);
        let (Outcome::Received(parcel) | Outcome::Viewed(parcel, _)) = &outcome else {
            return land(self.delivery_from(key.peer, outcome, Some((key, receipt)))?);
        };
        let tensor = parcel.clone().into_tensor();
        let landed = tensor.and_then(|tensor| land(Delivery(Whereabouts::Here(tensor))));
        let mut state = self.lock()?;
        match landed {
            Ok(_) => state.machine.dispose(key.peer, outcome),
            Err(_) => state.machine.give_back(key, receipt, outcome),
        }
        landed
    }

    /// A tensor that is still on its sender's GPU goes back by way of `receipt`, unless it is read.
    #[inline]
    pub(super) fn delivery_from(
        &self,
        owner: Rank,
        outcome: Outcome,
        receipt: Option<(Key<'_>, Receipt)>,
    ) -> Result<Delivery> {
        Ok(Delivery(match outcome {
            Outcome::Leased(header, offer, span) => Whereabouts::There(Box::new(Remote {
                endpoint: self.clone(),
                offer: (owner, offer),
                header,
                span,
                unread: receipt.map(|(key, receipt)| ((&key).into(), receipt)),
            })),
            outcome => Whereabouts::Here(self.tensor_from(owner, outcome)?),
        }))
    }
}
