//! The results of a collective that are not written as it runs.

use std::ptr::NonNull;

use tensorlane::binding::{HostArray, Results};
use tensorlane::{Result, Tensor};

/// Where the results go that the library does not write itself.
#[derive(Default)]
pub struct Outputs {
    pub makes_tensor: bool,
    /// Room for a count from each member.
    pub received: Option<NonNull<i64>>,
    /// The values and the locations of a `tl_all_reduce_loc`.
    pub located: Option<[HostArray<'static>; 2]>,
}

// SAFETY: the pointer is to numbers that C leaves to the call, on whichever thread that ends.
unsafe impl Send for Outputs {}
// SAFETY: as for `Send`. They are written only through `&mut`.
unsafe impl Sync for Outputs {}

impl Outputs {
    /// Gives the tensor that is for the caller, if there is one.
    pub fn fill(&mut self, results: Results) -> Result<Option<Tensor>> {
        let Results { tensor, counts, locations, .. } = results;
        for (index, &count) in counts.iter().enumerate() {
            // SAFETY: there is a count for each member, and by C's contract room for that many.
            self.received.inspect(|first| unsafe { first.add(index).write(count as i64) });
        }
        let located = self.located.iter_mut().flatten();
        for (array, result) in located.zip(tensor.iter().chain(&locations)) {
            array.as_mut()?.unpack(result.as_bytes()?);
        }
        Ok(tensor.filter(|_| self.makes_tensor))
    }
}
