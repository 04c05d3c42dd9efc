//! Handles. Each looks like a pointer to C, and is a kind, a generation and an index in that kind's table.
//!
//! A call holds its handle's slot, so freeing a handle waits for the calls that other threads are making on it.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;

use parking_lot::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard,
};
use tensorlane::{Error, Result};
use tensorlane_base::error;

use crate::arguments::is_null;

const INDEX_BITS: u32 = 28;
const GENERATION_BITS: u32 = 28;

/// The top byte of a handle, which no address has.
#[derive(Clone, Copy)]
pub enum Kind {
    World = 0x71,
    Cancel,
    Tensor,
    Registration,
    Pending,
    Set,
    Group,
}

struct Slot<T> {
    /// The handle that it has given last.
    handle: usize,
    value: Option<T>,
}

type Segment<T> = Box<[RwLock<Slot<T>>]>;

/// The values of the handles that C knows as `H *`.
pub struct Table<H, T> {
    kind: Kind,
    /// Each is twice the last, so that no slot ever moves.
    segments: [OnceLock<Segment<T>>; INDEX_BITS as usize],
    indexes: Mutex<Indexes>,
    handle: PhantomData<fn() -> H>,
}

struct Indexes {
    vacant: Vec<usize>,
    /// The highest that has been used. The first is 1.
    highest: usize,
}

impl<H, T> Table<H, T> {
    pub const fn new(kind: Kind) -> Self {
        Self {
            kind,
            segments: [const { OnceLock::new() }; INDEX_BITS as usize],
            indexes: Mutex::new(Indexes { vacant: Vec::new(), highest: 0 }),
            handle: PhantomData,
        }
    }

    #[inline]
    pub fn insert(&self, value: T) -> Result<*mut H> {
        let mut indexes = self.indexes.lock();
        let index = indexes.vacant.pop().unwrap_or_else(|| {
            indexes.highest += 1;
            indexes.highest
        });
        drop(indexes);
        let level = index.ilog2();
        let too_many = || error!(ResourceExhausted, "there are {index} handles of one type");
        let segment = self.segments.get(level as usize).ok_or_else(too_many)?;
        let vacant = |_| RwLock::new(Slot { handle: 0, value: None });
        let segment = segment.get_or_init(|| (0..1 << level).map(vacant).collect());
        let mut slot = segment[index - (1 << level)].write();
        let generation = ((slot.handle >> INDEX_BITS) + 1) % (1 << GENERATION_BITS);
        let kind = (self.kind as usize) << (INDEX_BITS + GENERATION_BITS);
        slot.handle = kind | generation << INDEX_BITS | index;
        slot.value = Some(value);
        Ok(ptr::without_provenance_mut(slot.handle))
    }

    #[inline(always)]
    fn slot(&self, argument: &str, handle: *const H) -> Result<&RwLock<Slot<T>>> {
        let index = handle.addr() % (1 << INDEX_BITS);
        let is_of_kind = handle.addr() >> (INDEX_BITS + GENERATION_BITS) == self.kind as usize;
        let find = |level: u32| self.segments[level as usize].get()?.get(index - (1 << level));
        let slot = index.checked_ilog2().filter(|_| is_of_kind).and_then(find);
        slot.ok_or_else(|| unknown(argument, handle.is_null()))
    }

    #[inline(always)]
    pub fn get(&self, argument: &str, handle: *const H) -> Result<MappedRwLockReadGuard<'_, T>> {
        // A call that comes while the handle is being freed must be able to end the one that is in the way.
        let slot = self.slot(argument, handle)?.read_recursive();
        RwLockReadGuard::try_map(slot, |it| {
            it.value.as_ref().filter(|_| it.handle == handle.addr())
        })
        .map_err(|_| freed(argument))
    }

    /// For a call that must be the only one on its handle. It may take the value, and must then call
    /// [`recycle`](Self::recycle).
    #[inline(always)]
    pub fn claim(
        &self,
        argument: &str,
        handle: *const H,
    ) -> Result<MappedRwLockWriteGuard<'_, Option<T>>> {
        let busy = || error!(FailedPrecondition, "another thread is making a call on {argument}");
        let slot = self.slot(argument, handle)?.try_write().ok_or_else(busy)?;
        let is_live = slot.handle == handle.addr() && slot.value.is_some();
        is_live
            .then(|| RwLockWriteGuard::map(slot, |it| &mut it.value))
            .ok_or_else(|| freed(argument))
    }

    #[inline]
    pub fn recycle(&self, handle: *const H) {
        self.indexes.lock().vacant.push(handle.addr() % (1 << INDEX_BITS));
    }

    /// Drops the value, unless the handle is NULL.
    pub fn free(&self, argument: &str, handle: *const H) -> Result<()> {
        if handle.is_null() {
            return Ok(());
        }
        // A freed handle must not wait for the calls on whichever has its slot now.
        drop(self.get(argument, handle)?);
        let mut slot = self.slot(argument, handle)?.write();
        let is_live = slot.handle == handle.addr();
        let value = slot.value.take_if(|_| is_live).ok_or_else(|| freed(argument))?;
        drop(slot);
        self.recycle(handle);
        drop(value);
        Ok(())
    }
}

#[cold]
fn unknown(argument: &str, is_null_pointer: bool) -> Error {
    match is_null_pointer {
        true => is_null(argument),
        false => error!(InvalidArgument, "{argument} is not a handle of the right type"),
    }
}

#[cold]
fn freed(argument: &str) -> Error {
    error!(InvalidArgument, "{argument} has been freed")
}
