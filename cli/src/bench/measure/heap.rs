//! The ordinary memory of `--mode foreign`.

use std::mem::MaybeUninit;

use rustix::mm::{Advice, madvise};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Context, Result};

use crate::bench::plan::Plan;

/// A vector of `len` zeros, on huge pages if the plan asks for them.
pub fn zeros<T: Clone + Default>(plan: &Plan, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(len).map_err(std::io::Error::from);
    reserved.context(|| {
        format!("cannot allocate {}", show_bytes(len.saturating_mul(size_of::<T>())))
    })?;
    if plan.huge_pages {
        advise_huge_pages(values.spare_capacity_mut());
    }
    values.resize(len, T::default());
    Ok(values)
}

/// Gives the advice that NumPy gives for a large array. A kernel that has no huge pages refuses it,
/// and then the peers have none either.
#[allow(unsafe_code)]
fn advise_huge_pages<T>(memory: &mut [MaybeUninit<T>]) {
    let page = rustix::param::page_size();
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(page);
    let len = size_of_val(memory).saturating_sub(skipped) / page * page;
    // SAFETY: the pages lie within `memory`, and this advice does not change their contents.
    let _ = unsafe { madvise(start.wrapping_add(skipped).cast(), len, Advice::LinuxHugepage) };
}
