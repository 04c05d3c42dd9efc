//! The collective calls that go on while the program does something else.

use tensorlane_collective::{Arguments, Background, Kind, Operation, Results};

use super::Group;
use super::calls::{tensor_of, with_counts, with_locations};
use crate::{Element, Pending, Reduce, Result, Tensor, TensorMut};

impl Group {
    /// Starts [`all_reduce`](Self::all_reduce), and returns at once.
    ///
    /// Any number of calls can be started, and they need no thread. Each matches the other members' next
    /// call, started or not, and they may end in any order. Dropping the handle does not stop one, since the
    /// others depend on it. If the group's timeout or cancellation ends [`wait`](Pending::wait), that
    /// poisons the group.
    ///
    /// ```
    /// # fn main() -> tensorlane::Result<()> {
    /// use tensorlane::{Reduce, Tensor, World};
    ///
    /// let world = World::join()?;
    /// let all = world.group("all", 0..world.size())?;
    /// let loss = all.start_all_reduce(&Tensor::scalar(0.5f32), Reduce::Mean)?;
    /// let steps = all.start_all_reduce(&Tensor::scalar(7u32), Reduce::Max)?;
    /// assert_eq!(steps.wait()?, Tensor::scalar(7u32));
    /// assert_eq!(loss.wait()?, Tensor::scalar(0.5f32));
    /// # Ok(())
    /// # }
    /// ```
    pub fn start_all_reduce(&self, tensor: &Tensor, reduce: Reduce) -> Result<Pending<Tensor>> {
        self.start_to_new(Operation::reducing(Kind::AllReduce, reduce, 0), tensor, None, tensor_of)
    }

    /// Starts [`all_reduce_in_place`](Self::all_reduce_in_place).
    pub fn start_all_reduce_in_place<T: Element>(
        &self,
        tensor: TensorMut<T>,
        reduce: Reduce,
    ) -> Result<Pending<TensorMut<T>>> {
        let operation = Operation::reducing(Kind::AllReduce, reduce, 0);
        self.start_into(operation, None, None, tensor)
    }

    /// Starts [`reduce`](Self::reduce).
    pub fn start_reduce(
        &self,
        root: usize,
        tensor: &Tensor,
        reduce: Reduce,
    ) -> Result<Pending<Option<Tensor>>> {
        let operation = Operation::reducing(Kind::Reduce, reduce, root);
        self.start_to_new(operation, tensor, None, |results| results.tensor)
    }

    /// Starts [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter(&self, tensor: &Tensor, reduce: Reduce) -> Result<Pending<Tensor>> {
        let operation = Operation::reducing(Kind::ReduceScatter, reduce, 0);
        self.start_to_new(operation, tensor, None, tensor_of)
    }

    /// Starts [`scan`](Self::scan).
    pub fn start_scan(&self, tensor: &Tensor, reduce: Reduce) -> Result<Pending<Tensor>> {
        let operation = Operation::reducing(Kind::Scan, reduce, 0);
        self.start_to_new(operation, tensor, None, tensor_of)
    }

    /// Starts [`exclusive_scan`](Self::exclusive_scan).
    pub fn start_exclusive_scan(&self, tensor: &Tensor, reduce: Reduce) -> Result<Pending<Tensor>> {
        let operation = Operation::reducing(Kind::ExclusiveScan, reduce, 0);
        self.start_to_new(operation, tensor, None, tensor_of)
    }

    /// Starts [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Element>(
        &self,
        root: usize,
        tensor: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        let operation = Operation::moving(Kind::Broadcast, root);
        self.start_into(operation, None, None, tensor)
    }

    /// Starts [`all_gather`](Self::all_gather).
    pub fn start_all_gather(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        let operation = Operation::moving(Kind::AllGather, 0);
        self.start_to_new(operation, tensor, None, tensor_of)
    }

    /// Starts [`gather`](Self::gather).
    pub fn start_gather(&self, root: usize, tensor: &Tensor) -> Result<Pending<Option<Tensor>>> {
        let operation = Operation::moving(Kind::Gather, root);
        self.start_to_new(operation, tensor, None, |results| results.tensor)
    }

    /// Starts [`scatter`](Self::scatter).
    pub fn start_scatter<T: Element>(
        &self,
        root: usize,
        tensor: Option<&Tensor>,
        part: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        let operation = Operation::moving(Kind::Scatter, root);
        self.start_into(operation, tensor, None, part)
    }

    /// Starts [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        let operation = Operation::moving(Kind::AllToAll, 0);
        self.start_to_new(operation, tensor, None, tensor_of)
    }

    /// Starts [`all_gatherv`](Self::all_gatherv).
    pub fn start_all_gatherv(&self, tensor: &Tensor) -> Result<Pending<(Tensor, Vec<usize>)>> {
        let operation = Operation::moving(Kind::AllGatherV, 0);
        self.start_to_new(operation, tensor, None, with_counts)
    }

    /// Starts [`gatherv`](Self::gatherv).
    #[expect(clippy::type_complexity, reason = "it is that of `gatherv`, pending")]
    pub fn start_gatherv(
        &self,
        root: usize,
        tensor: &Tensor,
    ) -> Result<Pending<Option<(Tensor, Vec<usize>)>>> {
        let operation = Operation::moving(Kind::GatherV, root);
        self.start_to_new(operation, tensor, None, |results| {
            results.tensor.zip(Some(results.counts))
        })
    }

    /// Starts [`scatterv`](Self::scatterv).
    pub fn start_scatterv<T: Element>(
        &self,
        root: usize,
        tensor: Option<(&Tensor, &[usize])>,
        part: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        let operation = Operation::moving(Kind::ScatterV, root);
        let (tensor, counts) = tensor.unzip();
        self.start_into(operation, tensor, counts, part)
    }

    /// Starts [`reduce_scatterv`](Self::reduce_scatterv).
    pub fn start_reduce_scatterv(
        &self,
        tensor: &Tensor,
        counts: &[usize],
        reduce: Reduce,
    ) -> Result<Pending<Tensor>> {
        let operation = Operation::reducing(Kind::ReduceScatterV, reduce, 0);
        self.start_to_new(operation, tensor, Some(counts), tensor_of)
    }

    /// Starts [`all_to_allv`](Self::all_to_allv).
    pub fn start_all_to_allv(
        &self,
        tensor: &Tensor,
        counts: &[usize],
    ) -> Result<Pending<(Tensor, Vec<usize>)>> {
        let operation = Operation::moving(Kind::AllToAllV, 0);
        self.start_to_new(operation, tensor, Some(counts), with_counts)
    }

    /// Starts [`all_reduce_loc`](Self::all_reduce_loc).
    pub fn start_all_reduce_loc(
        &self,
        tensor: &Tensor,
        reduce: Reduce,
        locations: Option<&Tensor>,
    ) -> Result<Pending<(Tensor, Tensor)>> {
        let operation = Operation::reducing(Kind::AllReduceLoc, reduce, 0);
        let tensor = tensor.clone();
        let locations = locations.cloned();
        self.start_call(move |turn| async move {
            let arguments = Arguments::new(operation, Some((&tensor).into()), None);
            let locations = locations.as_ref().map(Into::into);
            turn.perform(Arguments { locations, ..arguments }).await.map(with_locations)
        })
    }

    /// Starts [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Result<Pending<()>> {
        let operation = Operation::moving(Kind::Barrier, 0);
        self.start_call(move |turn| async move {
            turn.perform(Arguments::new(operation, None, None)).await.map(drop)
        })
    }

    /// Starts any call, whose memory `work` owns. Not public API.
    #[doc(hidden)]
    pub fn start_call<T: Send + 'static, Work>(
        &self,
        work: impl FnOnce(Background) -> Work,
    ) -> Result<Pending<T>>
    where
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        let transfer = self.shared.start_call(self.wait(), work)?;
        Ok(Pending::new(transfer, &self.world.wait_options))
    }

    fn start_to_new<T: Send + 'static>(
        &self,
        operation: Operation,
        tensor: &Tensor,
        counts: Option<&[usize]>,
        convert: fn(Results) -> T,
    ) -> Result<Pending<T>> {
        let tensor = tensor.clone();
        let counts = counts.map(<[usize]>::to_vec);
        self.start_call(move |turn| async move {
            let arguments = Arguments::new(operation, Some((&tensor).into()), None);
            turn.perform(Arguments { counts: counts.as_deref(), ..arguments }).await.map(convert)
        })
    }

    fn start_into<T: Element>(
        &self,
        operation: Operation,
        tensor: Option<&Tensor>,
        counts: Option<&[usize]>,
        mut output: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        let tensor = tensor.cloned();
        let counts = counts.map(<[usize]>::to_vec);
        self.start_call(move |turn| async move {
            let input = tensor.as_ref().map(Into::into);
            let counts = counts.as_deref();
            let into = Some((&mut output).into());
            turn.perform(Arguments { counts, ..Arguments::new(operation, input, into) }).await?;
            Ok(output)
        })
    }
}
