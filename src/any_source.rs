//! Receiving from any of several ranks, into the start of a buffer, or only looking.

use tensorlane_memory_registry::HostArray;

use crate::{Element, Envelope, Pending, Result, Sources, Tensor, World};

impl World {
    /// As [`recv`](Self::recv), from whichever rank sends under `name`. It gives that rank too.
    ///
    /// Each sender's tensors come in its order, and senders that have some waiting take turns. A rank
    /// that has gone fails the call only if it was the last of the others.
    ///
    /// ```
    /// # fn main() -> tensorlane::Result<()> {
    /// let world = tensorlane::World::join()?;
    /// world.send(0, "result", tensorlane::Tensor::scalar(0.5f64))?;
    /// let (source, result) = world.recv_any("result")?;
    /// assert_eq!((source, result.as_slice::<f64>()?), (0, &[0.5][..]));
    /// # Ok(())
    /// # }
    /// ```
    #[inline]
    pub fn recv_any(&self, name: &str) -> Result<(usize, Tensor)> {
        self.recv_from(Sources::ANY, name)
    }

    /// As [`recv_any`](Self::recv_any), from these sources.
    #[inline]
    pub fn recv_from<'a>(
        &self,
        sources: impl Into<Sources<'a>>,
        name: &str,
    ) -> Result<(usize, Tensor)> {
        let received = self.endpoint().recv_from(sources.into(), name, self.wait_options.start());
        received.map(|(tensor, receipt)| (receipt.source, tensor))
    }

    /// Starts a [`recv_any`](Self::recv_any).
    pub fn start_recv_any(&self, name: &str) -> Result<Pending<(usize, Tensor)>> {
        self.start_recv_from(Sources::ANY, name)
    }

    /// Starts a [`recv_from`](Self::recv_from).
    pub fn start_recv_from<'a>(
        &self,
        sources: impl Into<Sources<'a>>,
        name: &str,
    ) -> Result<Pending<(usize, Tensor)>> {
        self.pending(self.endpoint().start_recv_from(sources.into(), name))
    }

    /// As [`recv_slice`](Self::recv_slice), from these sources. It gives the rank that sent the tensor.
    #[inline]
    pub fn recv_slice_from<'a, T: Element>(
        &self,
        sources: impl Into<Sources<'a>>,
        name: &str,
        shape: impl AsRef<[usize]>,
        values: &mut [T],
    ) -> Result<usize> {
        let mut array = HostArray::of_mut_slice(shape.as_ref(), values)?;
        let wait = self.wait_options.start();
        let receipt =
            self.endpoint().recv_into_from(sources.into(), name, array.as_mut()?, wait)?;
        Ok(receipt.source)
    }

    /// Receives a tensor of any shape into the start of `values`, and leaves the rest of those as they
    /// are. One of another dtype, or with more elements, fails the call and waits for the next receive.
    ///
    /// ```
    /// # fn main() -> tensorlane::Result<()> {
    /// let world = tensorlane::World::join()?;
    /// world.send_slice(0, "ids", [3], &[7u32, 8, 9])?;
    /// let mut ids = [0u32; 100];
    /// let count = world.recv_prefix(0, "ids", &mut ids)?.count();
    /// assert_eq!(ids[..count], [7, 8, 9]);
    /// # Ok(())
    /// # }
    /// ```
    pub fn recv_prefix<'a, T: Element>(
        &self,
        sources: impl Into<Sources<'a>>,
        name: &str,
        values: &mut [T],
    ) -> Result<Envelope> {
        let mut array = HostArray::of_mut_slice(&[values.len()], values)?;
        let wait = self.wait_options.start();
        let received = self.endpoint().recv_prefix(sources.into(), name, array.as_mut()?, wait);
        received.map(|(envelope, _)| envelope)
    }

    /// Describes the tensor that a receive from these sources would get now, if one is waiting. It takes
    /// nothing and does not wait, and it fails if that receive would.
    pub fn probe<'a>(
        &self,
        sources: impl Into<Sources<'a>>,
        name: &str,
    ) -> Result<Option<Envelope>> {
        self.endpoint().probe(sources.into(), name, None)
    }

    /// As [`probe`](Self::probe), from any rank.
    pub fn probe_any(&self, name: &str) -> Result<Option<Envelope>> {
        self.probe(Sources::ANY, name)
    }

    /// As [`probe`](Self::probe), but it sleeps until there is a tensor.
    pub fn wait_probe<'a>(&self, sources: impl Into<Sources<'a>>, name: &str) -> Result<Envelope> {
        let found = self.endpoint().probe(sources.into(), name, Some(self.wait_options.start()))?;
        Ok(found.expect("a probe that waits finds something, or fails"))
    }
}
