//! Calls on a caller's own slices, which are borrowed only for the call.

use tensorlane_collective::{Kind, Operation};
use tensorlane_memory_registry::HostArray;
use tensorlane_rendezvous_rdma::Key;

use crate::{Element, Group, Reduce, Result, World};

impl World {
    /// As [`send`](Self::send), of a copy of `values` with this shape. On one host, a receiver that is
    /// waiting with a destination takes the start of the copy while the rest is being made.
    ///
    /// ```
    /// # fn main() -> tensorlane::Result<()> {
    /// let world = tensorlane::World::join()?;
    /// world.send_slice(0, "edge", [2, 2], &[1f64, 2.0, 3.0, 4.0])?;
    /// let mut halo = vec![0f64; 4];
    /// world.recv_slice(0, "edge", [2, 2], &mut halo)?;
    /// assert_eq!(halo, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok(())
    /// # }
    /// ```
    #[inline]
    pub fn send_slice<T: Element>(
        &self,
        to: usize,
        name: &str,
        shape: impl AsRef<[usize]>,
        values: &[T],
    ) -> Result<()> {
        let array = HostArray::of_slice(shape.as_ref(), values)?;
        self.endpoint().send(Key::user(to, name), &array, self.wait_options.start())
    }

    /// As [`recv_into`](Self::recv_into), into `values` taken with this shape. On `shm` and `tcp` the
    /// bytes land straight in the slice, and otherwise go through registered memory.
    ///
    /// After an error the elements are unspecified, and nothing writes to them any more.
    #[inline]
    pub fn recv_slice<T: Element>(
        &self,
        from: usize,
        name: &str,
        shape: impl AsRef<[usize]>,
        values: &mut [T],
    ) -> Result<()> {
        let mut array = HostArray::of_mut_slice(shape.as_ref(), values)?;
        self.endpoint()
            .recv_into(Key::user(from, name), array.as_mut()?, self.wait_options.start())
            .map(drop)
    }
}

impl Group {
    /// As [`all_reduce_in_place`](Self::all_reduce_in_place), of a slice. It may be matched with any
    /// all-reduce of as many elements.
    pub fn all_reduce_slice<T: Element>(&self, values: &mut [T], reduce: Reduce) -> Result<()> {
        self.on_slice(Operation::reducing(Kind::AllReduce, reduce, 0), values)
    }

    /// As [`reduce`](Self::reduce), into the slice of `root`. The other members' are left as they are.
    pub fn reduce_slice<T: Element>(
        &self,
        root: usize,
        values: &mut [T],
        reduce: Reduce,
    ) -> Result<()> {
        self.on_slice(Operation::reducing(Kind::Reduce, reduce, root), values)
    }

    /// As [`broadcast`](Self::broadcast), of a slice.
    pub fn broadcast_slice<T: Element>(&self, root: usize, values: &mut [T]) -> Result<()> {
        self.on_slice(Operation::moving(Kind::Broadcast, root), values)
    }

    /// As [`all_gather`](Self::all_gather). `gathered` gets the members' values one after another.
    pub fn all_gather_slice<T: Element>(&self, values: &[T], gathered: &mut [T]) -> Result<()> {
        let shape = [self.ranks().len(), gathered.len() / self.ranks().len()];
        self.between_slices(Operation::moving(Kind::AllGather, 0), values, &shape, gathered)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter). `part` gets this member's part.
    pub fn reduce_scatter_slice<T: Element>(
        &self,
        values: &[T],
        part: &mut [T],
        reduce: Reduce,
    ) -> Result<()> {
        let operation = Operation::reducing(Kind::ReduceScatter, reduce, 0);
        self.between_slices(operation, values, &[part.len()], part)
    }

    /// As [`all_to_all`](Self::all_to_all), into a slice of the same length.
    pub fn all_to_all_slice<T: Element>(&self, values: &[T], received: &mut [T]) -> Result<()> {
        let operation = Operation::moving(Kind::AllToAll, 0);
        self.between_slices(operation, values, &[received.len()], received)
    }

    fn between_slices<T: Element>(
        &self,
        operation: Operation,
        values: &[T],
        shape: &[usize],
        result: &mut [T],
    ) -> Result<()> {
        let input = HostArray::of_slice(&[values.len()], values)?;
        let mut output = HostArray::of_mut_slice(shape, result)?;
        self.to_array(operation, (&input).into(), output.as_mut()?)
    }

    #[inline]
    fn on_slice<T: Element>(&self, operation: Operation, values: &mut [T]) -> Result<()> {
        let mut array = HostArray::of_mut_slice(&[values.len()], values)?;
        self.in_place(operation, array.as_mut()?.into())
    }
}
