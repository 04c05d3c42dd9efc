//! The objects of verbs. Each begins with the struct that the program sees, so a pointer to one is
//! a pointer to the other.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rdma_mummy_sys as sys;
use tensorlane_os::Origin;
use tensorlane_soft_roce::Flow;
use tensorlane_soft_roce::engine::{SendRequest, WorkCompletion};

use crate::channel::Channel;
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, require};
use crate::runtime::{self, Guard};
use crate::state::Owner;

/// A struct that the program may read, and in places write.
#[repr(transparent)]
pub struct Raw<T>(UnsafeCell<T>);

impl<T> Raw<T> {
    /// All zeros, and then whatever `fill` sets.
    ///
    /// # Safety
    ///
    /// All zeros must be a valid `T`, as it is for each of rdma-core's structs.
    pub unsafe fn new(fill: impl FnOnce(&mut T)) -> Self {
        // SAFETY: the caller's promise.
        let mut value = unsafe { std::mem::zeroed() };
        fill(&mut value);
        Self(UnsafeCell::new(value))
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// Moves an object to the heap for good, and gives the pointer by which the program knows it.
pub fn publish<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

/// The object of ours that the program knows by `pointer`.
///
/// # Safety
///
/// It must be null, or be from [`publish`] of a `T` that outlives the result.
#[inline]
pub unsafe fn object<'a, T>(pointer: *const impl Sized) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    given(unsafe { pointer.cast::<T>().as_ref() })
}

/// Counts the objects that depend on one, which cannot be destroyed before them.
#[derive(Clone, Default)]
pub struct Users(Arc<()>);

impl Users {
    pub fn check_none(&self, what: &str) -> Outcome {
        require!(
            Arc::strong_count(&self.0) == 1,
            EBUSY,
            "the {what} is still in use; destroy what depends on it first"
        );
        Ok(())
    }
}

/// The kinds of object whose number is limited.
#[derive(Clone, Copy)]
pub enum Kind {
    Domain,
    Region,
    CompletionQueue,
    ReceiveQueue,
    QueuePair,
    AddressHandle,
}

/// An object's place in its context.
pub struct Membership {
    pub owner: Arc<Owner>,
    kind: Kind,
    origin: Origin,
}

impl Membership {
    pub fn new(owner: &Arc<Owner>, kind: Kind) -> Outcome<Self> {
        let limits = &PROFILE.limits;
        let (name, limit) = match kind {
            Kind::Domain => ("max_pd", limits.max_pd),
            Kind::Region => ("max_mr", limits.max_mr),
            Kind::CompletionQueue => ("max_cq", limits.max_cq),
            Kind::ReceiveQueue => ("max_srq", limits.max_srq),
            Kind::QueuePair => ("max_qp", limits.max_qp),
            Kind::AddressHandle => ("max_ah", limits.max_ah),
        };
        require!(!owner.is_closed.load(Relaxed), EIO, "the device has been closed");
        let before = owner.counts[kind as usize].fetch_add(1, Relaxed);
        let membership = Self { owner: owner.clone(), kind, origin: Origin::here() };
        require!(before < limit, ENOMEM, "the device's {name} is {limit}");
        Ok(membership)
    }

    /// Checks that the machine still has the object.
    #[inline]
    pub fn check(&self) -> Outcome {
        require!(!self.origin.is_inherited(), EIO, "the object was made before a fork");
        require!(!self.owner.is_closed.load(Relaxed), EIO, "the device has been closed");
        Ok(())
    }

    /// Locks the adapter, if it still has the object.
    #[inline]
    pub fn lock(&self) -> Outcome<Guard> {
        self.check()?;
        runtime::lock()
    }

    /// As `lock`, for destroying the object. `None` if the adapter has nothing left of it.
    pub fn lock_if_live(&self) -> Outcome<Option<Guard>> {
        self.check().ok().map(|()| runtime::lock()).transpose()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.owner.counts[self.kind as usize].fetch_sub(1, Relaxed);
    }
}

#[repr(C)]
pub struct Device {
    pub raw: Raw<sys::ibv_device>,
    /// libmlx5 and its like look past the struct to see whether the device is theirs.
    pub private: [usize; 16],
    pub index: usize,
}

// SAFETY: nothing writes to a device once it is made.
unsafe impl Sync for Device {}
// SAFETY: it holds no pointer but null ones.
unsafe impl Send for Device {}

/// Its `ibv_context` is at the end of its tables, and not at its start.
#[repr(C)]
pub struct Context {
    pub raw: Raw<sys::verbs_context>,
    pub owner: Arc<Owner>,
    /// Stands for the kernel's command descriptor, which programs expect to be open.
    pub command: OwnedFd,
}

impl Context {
    const OFFSET: usize = offset_of!(sys::verbs_context, context);

    /// The inverse of [`handle`](Self::handle).
    pub fn pointer(context: *mut sys::ibv_context) -> *mut Self {
        if context.is_null() {
            context.cast()
        } else {
            context.wrapping_byte_sub(Self::OFFSET).cast()
        }
    }

    /// # Safety
    ///
    /// As for [`object`].
    pub unsafe fn of<'a>(context: *mut sys::ibv_context) -> Outcome<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { object(Self::pointer(context)) }
    }

    pub fn handle(context: *mut Self) -> *mut sys::ibv_context {
        context.wrapping_byte_add(Self::OFFSET).cast()
    }
}

impl Owner {
    /// The adapter's index for the port that this device numbers so.
    pub fn port(&self, number: impl Into<u32>) -> Outcome<usize> {
        let number = number.into() as usize;
        let count = PROFILE.ports;
        require!(
            (1..=count).contains(&number),
            EINVAL,
            "there is no port {number}; they are 1 to {count}"
        );
        Ok(self.device * count + number - 1)
    }
}

#[repr(C)]
pub struct Domain {
    pub raw: Raw<sys::ibv_pd>,
    pub context: *mut sys::ibv_context,
    pub member: Membership,
    pub id: u32,
    pub users: Users,
}

#[repr(C)]
pub struct Region {
    pub raw: Raw<sys::ibv_mr>,
    pub member: Membership,
    pub key: u32,
    /// What `ibv_rereg_mr` may change: its address on the wire, its access flags and its domain.
    pub iova: u64,
    pub access: u32,
    pub domain: Users,
}

#[repr(C)]
pub struct CompletionChannel {
    pub raw: Raw<sys::ibv_comp_channel>,
    pub channel: Arc<Channel<()>>,
    pub users: Users,
}

#[repr(C)]
pub struct CompletionQueue {
    /// It begins with the fields of an `ibv_cq`.
    pub raw: Raw<sys::ibv_cq_ex>,
    pub member: Membership,
    pub id: usize,
    pub channel: Option<(Arc<Channel<()>>, Users)>,
    pub users: Users,
    /// What the extended calls read. It is guarded by the mutex in `raw`.
    pub current: UnsafeCell<Option<WorkCompletion>>,
}

#[repr(C)]
pub struct SharedReceiveQueue {
    pub raw: Raw<sys::ibv_srq>,
    pub member: Membership,
    pub id: usize,
    pub max_sge: u32,
    pub users: Users,
    pub _domain: Users,
}

#[repr(C)]
pub struct QueuePair {
    /// It begins with an `ibv_qp`.
    pub raw: Raw<sys::ibv_qp_ex>,
    pub member: Membership,
    pub qpn: u32,
    pub domain: u32,
    pub is_reliable: bool,
    pub has_shared_receives: bool,
    pub signals_all: bool,
    pub capacity: sys::ibv_qp_cap,
    /// The operations that the extended calls may post. `None` if it was not made for them.
    pub operations: Option<u64>,
    /// As they were last set. The lock is held for the whole of a change.
    pub attributes: Mutex<sys::ibv_qp_attr>,
    /// What has been built since `ibv_wr_start`. It is guarded by the mutex in `raw`.
    pub built: UnsafeCell<Outcome<Vec<SendRequest>>>,
    pub _parents: Vec<Users>,
}

#[repr(C)]
pub struct AddressHandle {
    pub raw: Raw<sys::ibv_ah>,
    pub _member: Membership,
    pub flow: Flow,
    pub domain: u32,
    pub _domain: Users,
}
