//! Receives and probes, from one rank or from any.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tensorlane::binding::{Fit, GpuTarget};
use tensorlane::{Sources, World};

use crate::arguments::{Timeout, naturals};
use crate::array::Array;
use crate::cuda::{AnyArray, means_gpu};
use crate::dtypes;
use crate::errors::{OrRaise, invalid};
use crate::pending::{Pending, Receive};
use crate::received::{Transferred, give_back};
use crate::waiting::wait;

/// Whom a call is from.
pub enum Senders {
    One(usize),
    Any { ranks: Option<Vec<usize>>, fail_on_loss: bool },
}

impl Senders {
    /// `any` is the call to point to for MPI's wildcard.
    #[inline]
    pub fn one(world: &World, source: Option<i64>, any: &str) -> PyResult<Self> {
        let none = || invalid!("source is None; to receive from any rank, call {any}");
        world.check_source(source.ok_or_else(none)?, any).map(Self::One).or_raise()
    }

    pub fn any(
        world: &World,
        sources: Option<&Bound<'_, PyAny>>,
        fail_on_loss: bool,
    ) -> PyResult<Self> {
        let ranks = sources.map(|it| naturals("sources", it)).transpose()?;
        for &rank in ranks.iter().flatten() {
            world.check_rank("each of sources", rank as i64).or_raise()?;
        }
        Ok(Self::Any { ranks, fail_on_loss })
    }

    #[inline]
    fn sources(&self) -> Sources<'_> {
        match self {
            &Self::One(rank) => rank.into(),
            Self::Any { ranks, fail_on_loss } => {
                let sources = ranks.as_deref().map_or(Sources::ANY, Sources::among);
                if *fail_on_loss { sources.fail_on_loss() } else { sources }
            }
        }
    }

    fn is_any(&self) -> bool {
        matches!(self, Self::Any { .. })
    }
}

/// Where a receive's tensor is to go, as the program said that.
pub struct Place<'py> {
    pub out: Option<Bound<'py, PyAny>>,
    pub is_prefix: bool,
    pub device: Option<Bound<'py, PyAny>>,
}

impl Place<'_> {
    /// The destination on the host, or else where on the GPU. With neither, the result is a new `Tensor`.
    #[inline(always)]
    fn resolve(&self, world: &World) -> PyResult<(Option<Array>, Option<Box<GpuTarget>>)> {
        let Self { out, is_prefix, device } = self;
        let Some(out) = out else {
            if *is_prefix {
                return Err(invalid!("prefix=True needs an out, whose start is to be filled"));
            }
            return Ok((None, means_gpu(world, device.as_ref())?.then(|| GpuTarget::New.into())));
        };
        if device.is_some() {
            return Err(invalid!("give either out or device"));
        }
        let fit = if *is_prefix { Fit::Prefix } else { Fit::Exact };
        Ok(match AnyArray::destination(world, out)? {
            AnyArray::Host(array) => (Some(array), None),
            AnyArray::Gpu(array) => (None, Some(GpuTarget::Array(*array, fit).into())),
        })
    }
}

#[inline(always)]
pub fn recv(
    py: Python<'_>,
    world: &World,
    (senders, name): (Senders, &str),
    place: Place<'_>,
    timeout: Option<Timeout>,
) -> PyResult<Py<PyAny>> {
    let (mut into, on_gpu) = place.resolve(world)?;
    let Place { out, is_prefix, .. } = place;
    let mut received = None;
    let waited = wait(py, timeout, |options| {
        let world = world.with_wait_options(options);
        let sources = senders.sources();
        if let Some(target) = &on_gpu {
            let wait = world.wait_options().start();
            let landed = world.endpoint().recv_to_gpu(sources, name, target, wait)?;
            let receipt = landed.receipt;
            received = Some((Transferred::of_landed(&world, landed, is_prefix), receipt));
            return Ok(());
        }
        received = Some(match into.as_mut().map(|it| it.elements.as_mut()).transpose()? {
            Some(array) if is_prefix => {
                let (envelope, receipt) = world.recv_array_prefix(sources, name, array)?;
                (Transferred::Prefix(envelope), receipt)
            }
            Some(array) => (Transferred::Whole, world.recv_array(sources, name, array)?),
            None => {
                let (tensor, receipt) = world.recv_with_receipt(sources, name)?;
                (Transferred::New(tensor), receipt)
            }
        });
        Ok(())
    });
    drop(into);
    let Some((transferred, receipt)) = received else { return waited.map(|()| py.None()) };
    let result = transferred.into_object(py, out.map(Bound::unbind))?;
    // This comes last, since a signal that is pending now is raised before the caller has the result.
    if let Err(raised) = waited.and_then(|()| py.check_signals()) {
        give_back(world, name, receipt, result.bind(py))?;
        return Err(raised);
    }
    if senders.is_any() { (receipt.source, result).into_py_any(py) } else { Ok(result) }
}

pub fn start_recv(
    py: Python<'_>,
    world: &World,
    (senders, name): (Senders, &str),
    place: Place<'_>,
) -> PyResult<Pending> {
    let (array, on_gpu) = place.resolve(world)?;
    let Place { out, is_prefix, .. } = place;
    // SAFETY: the `Pending` keeps `array` until after the request has gone, and the program leaves
    // the elements alone until then.
    #[allow(unsafe_code)]
    let elements = array.as_ref().map(|it| unsafe { it.elements.alias() });
    let mut request = None;
    let waited = wait(py, None, |options| {
        let world = world.with_wait_options(options);
        world.endpoint().check_open()?;
        let sources = senders.sources();
        if let Some(target) = on_gpu {
            let started = world.endpoint().start_recv_to_gpu(sources, name, *target)?;
            request = Some(started.map(move |it| Transferred::of_landed(&world, it, is_prefix)));
            return Ok(());
        }
        request = Some(match elements {
            Some(array) if is_prefix => {
                world.start_recv_array(sources, name, array, Fit::Prefix)?.map(Transferred::Prefix)
            }
            Some(array) => world
                .start_recv_array(sources, name, array, Fit::Exact)?
                .map(|_| Transferred::Whole),
            None => {
                let request = world.start_recv_from(sources, name)?.into_request();
                request.map(|(_, tensor)| Transferred::New(tensor))
            }
        });
        Ok(())
    });
    let receive =
        Receive { world: world.clone(), name: name.into(), gives_source: senders.is_any() };
    let into = out.map(|out| (array, out.unbind()));
    // If the call was interrupted, this gives the receive up as it drops.
    let pending = request.map(|it| Pending::of_transfer(it, Some(receive), into));
    waited.map(|()| pending.expect("it has been started"))
}

pub fn probe<'py>(
    py: Python<'py>,
    world: &World,
    (senders, name): (Senders, &str),
    block: bool,
    timeout: Option<Timeout>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    if timeout.is_some() && !block {
        return Err(invalid!("timeout needs block=True, since a probe does not wait without that"));
    }
    let found = wait(py, timeout, |options| match block {
        true => world.with_wait_options(options).wait_probe(senders.sources(), name).map(Some),
        false => world.probe(senders.sources(), name),
    })?;
    let Some(found) = found else { return Ok(None) };
    let (dtype, shape) = dtypes::describe(py, found.dtype(), found.shape(), found.fields())?;
    let classes = py.import("tensorlane._probing")?;
    let described = match senders.is_any() {
        true => classes.call_method1("Envelope", (found.source(), dtype, shape)),
        false => classes.call_method1("Header", (dtype, shape)),
    };
    described.map(Some)
}
