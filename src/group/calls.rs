//! The collective calls that wait for their results.

use tensorlane_collective::{Arguments, Kind, Operation, Results};

use super::Group;
use crate::{Element, GpuTensor, Reduce, Result, Tensor, TensorMut};

impl Group {
    /// Waits until every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.shared.barrier(self.wait())
    }

    /// Combines the members' tensors, element by element. Each gets the same bits.
    pub fn all_reduce(&self, tensor: &Tensor, reduce: Reduce) -> Result<Tensor> {
        self.shared.all_reduce(tensor, reduce, self.wait())
    }

    /// As [`all_reduce`](Self::all_reduce), into the tensor itself, which it may be matched with.
    /// After an error the elements are unspecified.
    pub fn all_reduce_in_place<T: Element>(
        &self,
        tensor: &mut TensorMut<T>,
        reduce: Reduce,
    ) -> Result<()> {
        self.in_place(Operation::reducing(Kind::AllReduce, reduce, 0), tensor.into())
    }

    /// As [`all_reduce`](Self::all_reduce), but only `root` gets the result.
    pub fn reduce(&self, root: usize, tensor: &Tensor, reduce: Reduce) -> Result<Option<Tensor>> {
        let result = self.to_new(Operation::reducing(Kind::Reduce, reduce, root), tensor.into())?;
        Ok((root == self.index()).then_some(result))
    }

    /// As [`all_reduce`](Self::all_reduce), but each member gets only its part of the first axis. A
    /// vector is cut as equally as can be; any other first axis must be a multiple of the group's
    /// size.
    pub fn reduce_scatter(&self, tensor: &Tensor, reduce: Reduce) -> Result<Tensor> {
        self.to_new(Operation::reducing(Kind::ReduceScatter, reduce, 0), tensor.into())
    }

    /// The members' tensors, stacked along a new first axis.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.shared.all_gather(tensor, self.wait())
    }

    /// Copies `root`'s tensor into every other member's. After an error their elements are
    /// unspecified.
    pub fn broadcast<T: Element>(&self, root: usize, tensor: &mut TensorMut<T>) -> Result<()> {
        self.in_place(Operation::moving(Kind::Broadcast, root), tensor.into())
    }

    /// Cuts the first axis into equal parts, and sends part `i` to member `i`. Part `i` of the
    /// result is what that member sent.
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor> {
        self.to_new(Operation::moving(Kind::AllToAll, 0), tensor.into())
    }

    /// Combines the tensors of the members up to and including this one.
    pub fn scan(&self, tensor: &Tensor, reduce: Reduce) -> Result<Tensor> {
        self.to_new(Operation::reducing(Kind::Scan, reduce, 0), tensor.into())
    }

    /// Combines the tensors of the members before this one. The first member gets zeros.
    pub fn exclusive_scan(&self, tensor: &Tensor, reduce: Reduce) -> Result<Tensor> {
        self.to_new(Operation::reducing(Kind::ExclusiveScan, reduce, 0), tensor.into())
    }

    /// The [`Min`](Reduce::Min) or the [`Max`](Reduce::Max) of each element, and as `i64` its location.
    /// That is the index of the member that had it, unless the members give `locations` of the tensor's
    /// shape. A NaN beats any number, and of two that tie the lower location wins.
    pub fn all_reduce_loc(
        &self,
        tensor: &Tensor,
        reduce: Reduce,
        locations: Option<&Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let operation = Operation::reducing(Kind::AllReduceLoc, reduce, 0);
        let locations = locations.map(Into::into);
        let arguments =
            Arguments { locations, ..Arguments::new(operation, Some(tensor.into()), None) };
        self.call(arguments).map(with_locations)
    }

    /// As [`all_gather`](Self::all_gather), but only `root` gets the result.
    pub fn gather(&self, root: usize, tensor: &Tensor) -> Result<Option<Tensor>> {
        let result = self.to_new(Operation::moving(Kind::Gather, root), tensor.into())?;
        Ok((root == self.index()).then_some(result))
    }

    /// Cuts the first axis of `root`'s tensor into equal parts, and copies part `i` into member `i`'s `part`,
    /// which may have any shape of that size. The other members need give no tensor.
    pub fn scatter<T: Element>(
        &self,
        root: usize,
        tensor: Option<&Tensor>,
        part: &mut TensorMut<T>,
    ) -> Result<()> {
        let operation = Operation::moving(Kind::Scatter, root);
        self.call(Arguments::new(operation, tensor.map(Into::into), Some(part.into()))).map(drop)
    }

    /// The members' tensors, joined along the first axis, and how long that is in each. They may differ only
    /// in that.
    pub fn all_gatherv(&self, tensor: &Tensor) -> Result<(Tensor, Vec<usize>)> {
        self.with_rows(Operation::moving(Kind::AllGatherV, 0), tensor, None).map(with_counts)
    }

    /// As [`all_gatherv`](Self::all_gatherv), but only `root` gets the result.
    pub fn gatherv(&self, root: usize, tensor: &Tensor) -> Result<Option<(Tensor, Vec<usize>)>> {
        let results = self.with_rows(Operation::moving(Kind::GatherV, root), tensor, None)?;
        Ok(results.tensor.zip(Some(results.counts)))
    }

    /// As [`scatter`](Self::scatter), but the root gives the number of rows for each member with its tensor.
    /// `part` must have the shape of this member's rows.
    pub fn scatterv<T: Element>(
        &self,
        root: usize,
        tensor: Option<(&Tensor, &[usize])>,
        part: &mut TensorMut<T>,
    ) -> Result<()> {
        let (tensor, counts) = tensor.unzip();
        let operation = Operation::moving(Kind::ScatterV, root);
        let arguments = Arguments::new(operation, tensor.map(Into::into), Some(part.into()));
        self.call(Arguments { counts, ..arguments }).map(drop)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), but member `i` gets `counts[i]` rows. All give the same
    /// counts.
    pub fn reduce_scatterv(
        &self,
        tensor: &Tensor,
        counts: &[usize],
        reduce: Reduce,
    ) -> Result<Tensor> {
        let operation = Operation::reducing(Kind::ReduceScatterV, reduce, 0);
        self.with_rows(operation, tensor, Some(counts)).map(tensor_of)
    }

    /// Sends the next `counts[i]` rows to each member `i` in turn. Gives the rows that the members sent this
    /// one, in their order, and how many are from each.
    pub fn all_to_allv(&self, tensor: &Tensor, counts: &[usize]) -> Result<(Tensor, Vec<usize>)> {
        self.with_rows(Operation::moving(Kind::AllToAllV, 0), tensor, Some(counts)).map(with_counts)
    }

    /// As [`all_reduce`](Self::all_reduce), on the members' GPUs.
    pub fn all_reduce_gpu(&self, tensor: &GpuTensor, reduce: Reduce) -> Result<GpuTensor> {
        self.shared.all_reduce_gpu(&tensor.0, reduce, self.wait()).map(GpuTensor)
    }

    /// As [`broadcast`](Self::broadcast), on the members' GPUs.
    pub fn broadcast_gpu(&self, root: usize, tensor: &mut GpuTensor) -> Result<()> {
        self.shared.broadcast_gpu(root, &mut tensor.0, self.wait())
    }

    /// Any call on host memory. Not public API.
    #[doc(hidden)]
    pub fn call(&self, arguments: Arguments<'_, '_>) -> Result<Results> {
        self.shared.call(arguments, self.wait())
    }

    fn with_rows(
        &self,
        operation: Operation,
        tensor: &Tensor,
        counts: Option<&[usize]>,
    ) -> Result<Results> {
        self.call(Arguments { counts, ..Arguments::new(operation, Some(tensor.into()), None) })
    }
}

/// The result of a call that gives every member one.
pub fn tensor_of(results: Results) -> Tensor {
    results.tensor.expect("the call had no destination")
}

pub fn with_counts(mut results: Results) -> (Tensor, Vec<usize>) {
    let counts = std::mem::take(&mut results.counts);
    (tensor_of(results), counts)
}

pub fn with_locations(mut results: Results) -> (Tensor, Tensor) {
    let locations = results.locations.take().expect("the call gives locations");
    (tensor_of(results), locations)
}
