//! Receives into arrays.

use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorlane_base::{Rank, Result, Wait};
use tensorlane_rendezvous_rdma::{
    self as rendezvous, Delivery, Endpoint, Key, Landing, Receipt, Take,
};
use tensorlane_tensor::{BufferMut, Heap, OrHeap, raw};

use crate::array::Array;
use crate::errors::OrRaise;
use crate::memory::Loan;
use crate::tensor::Output;

pub enum Transfer {
    Send(rendezvous::Pending<()>),
    /// Into new memory.
    New(rendezvous::Pending<tensorlane::Tensor>),
    /// In place if it can be, and then copied into the array.
    Copied(rendezvous::Pending<Delivery>),
    /// Into new memory, and then copied into the array.
    Staged(rendezvous::Pending<BufferMut>),
    /// Straight into the array.
    Direct(
        rendezvous::Pending<BufferMut>,
        #[allow(dead_code, reason = "it is kept to be dropped")] Loan,
    ),
}

/// A tensor that has been received, and that the program has not been given yet.
pub struct Arrival {
    /// `None` if it is in the caller's array.
    pub tensor: Option<tensorlane::Tensor>,
    pub receipt: Receipt,
}

impl Transfer {
    /// One that `is_awaited` at once may hold the sender's memory until then. Any other must not: its
    /// caller may first wait for something that the sender does only after the release.
    pub fn receive(
        endpoint: &Endpoint,
        key: Key<'_>,
        into: Option<&Array>,
        is_awaited: bool,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let Some(into) = into else { return endpoint.start_recv(key, Take::Copy).map(Self::New) };
        match into.lend(endpoint) {
            None if is_awaited => {
                endpoint.start_recv_like(key, into.dtype, into.shape.clone()).map(Self::Copied)
            }
            lent => Self::land(endpoint, into, lent, wait, |it| endpoint.start_recv_over(key, it)),
        }
    }

    pub fn receive_any(
        endpoint: &Endpoint,
        sources: &[Rank],
        name: &str,
        into: &Array,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let post = |landing| endpoint.start_recv_any(sources, name, landing);
        Self::land(endpoint, into, into.lend(endpoint), wait, post)
    }

    fn land(
        endpoint: &Endpoint,
        into: &Array,
        lent: Option<(BufferMut, Loan)>,
        wait: Wait<'_>,
        post: impl FnOnce(Landing) -> Result<rendezvous::Pending<BufferMut>>,
    ) -> Result<Self> {
        let landing = |buffer, is_borrowed| Landing {
            dtype: into.dtype,
            shape: into.shape.clone(),
            buffer,
            is_borrowed,
        };
        match lent {
            Some((buffer, loan)) => Ok(Self::Direct(post(landing(buffer, true))?, loan)),
            None => {
                endpoint.make_room(into.len, wait);
                // What fills the arena may be this very tensor, given back. If it is not, the match
                // finds out whether there is room.
                let stage = BufferMut::new(&OrHeap(endpoint), into.len)?;
                post(landing(stage, false)).map(Self::Staged)
            }
        }
    }

    /// If `wait` ends first it goes on, unless it `is_last`. A send gives `None`.
    pub fn wait(
        &mut self,
        into: Option<&mut Array>,
        wait: Wait<'_>,
        is_last: bool,
    ) -> Result<Option<Arrival>> {
        fn end<T>(
            it: &mut rendezvous::Pending<T>,
            wait: Wait<'_>,
            is_last: bool,
        ) -> Result<(T, Option<Receipt>)> {
            let result = if is_last { it.conclude(wait) } else { it.wait(wait) }?;
            Ok((result, it.receipt()))
        }
        let (tensor, receipt) = match self {
            Self::Send(it) => (None, end(it, wait, is_last)?.1),
            Self::Direct(it, _) => (None, end(it, wait, is_last)?.1),
            Self::Staged(it) => {
                let (stage, receipt) = end(it, wait, is_last)?;
                into.into_iter().for_each(|array| array.unpack(&stage));
                (None, receipt)
            }
            Self::New(it) => {
                let (tensor, receipt) = end(it, wait, is_last)?;
                (Some(tensor), receipt)
            }
            Self::Copied(it) => {
                let (delivery, receipt) = end(it, wait, is_last)?;
                let tensor = delivery.on_host(wait)?;
                into.into_iter().for_each(|array| array.unpack(raw::buffer(&tensor)));
                (None, receipt)
            }
        };
        Ok(receipt.map(|receipt| Arrival { tensor, receipt }))
    }

    /// Whether its result has yet to be taken.
    pub fn is_going_on(&self) -> bool {
        match self {
            Self::Send(it) => it.is_going_on(),
            Self::Staged(it) | Self::Direct(it, _) => it.is_going_on(),
            Self::New(it) => it.is_going_on(),
            Self::Copied(it) => it.is_going_on(),
        }
    }

    pub fn is_ready(&self) -> bool {
        match self {
            Self::Send(it) => it.is_ready(),
            Self::Staged(it) | Self::Direct(it, _) => it.is_ready(),
            Self::New(it) => it.is_ready(),
            Self::Copied(it) => it.is_ready(),
        }
    }
}

impl Arrival {
    /// A blocking receive.
    #[inline]
    pub fn wait_for(
        endpoint: &Endpoint,
        key: Key<'_>,
        into: Option<&mut Array>,
        wait: Wait<'_>,
    ) -> Result<Option<Self>> {
        let Some(into) = into else {
            let (tensor, receipt) = endpoint.recv_with_receipt(key, Take::Copy, wait)?;
            return Ok(Some(Self { tensor: Some(tensor), receipt }));
        };
        let dtype = into.dtype;
        let shape = into.shape.clone();
        if let Some(bytes) = into.bytes_mut()
            && let Some(receipt) = endpoint.try_recv_over(key, dtype, &shape, bytes)?
        {
            return Ok(Some(Self { tensor: None, receipt }));
        }
        Transfer::receive(endpoint, key, Some(into), true, wait)?.wait(Some(into), wait, true)
    }

    /// Leaves it for the next receive of `name`.
    #[cold]
    pub fn give_back(self, endpoint: &Endpoint, name: &str, into: Option<&Array>) {
        let copy = |array: &Array| {
            let packed = array.packed(&OrHeap(endpoint))?;
            raw::from_parts(array.dtype, array.shape.clone(), packed.freeze())
        };
        if let Some(tensor) = self.tensor.map(Ok).or_else(|| into.map(copy)) {
            endpoint.give_back(name, self.receipt, tensor);
        }
    }

    /// What the program is given, unless that is its own array.
    #[inline]
    pub fn into_object(self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        // Only a tensor that its own rank is still sending needs a copy, and a full arena must not lose it.
        let object = |tensor| Output::of(tensor, &Heap).or_raise()?.into_object(py);
        self.tensor.map(object).transpose()
    }
}

/// Leaves a copy of what a receive has given for the next receive of `name`.
#[cold]
pub fn give_back(
    endpoint: &Endpoint,
    name: &str,
    receipt: Receipt,
    result: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (tensor, array) = match result.cast::<PyList>() {
        Ok(strings) => {
            let strings: Vec<Vec<u8>> = strings.extract()?;
            (Some(raw::from_strings(&Heap, &[strings.len()], &strings).or_raise()?), None)
        }
        Err(_) => (None, Some(Array::of(result)?)),
    };
    result.py().detach(|| Arrival { tensor, receipt }.give_back(endpoint, name, array.as_ref()));
    Ok(())
}
