//! Reading parts of an open set's tensors.

use foldhash::HashMap;
use tensorlane_base::{Result, Wait, bail, error, list_names};
use tensorlane_gpu::GpuTensor;
use tensorlane_memory_registry::{DescriptorMut, GpuArray, HostArray, HostArrayMut};
use tensorlane_tensor::{Allocator, BufferMut, Fields, Tensor, raw};

use super::catalog::SetTensor;
use super::open::SetLease;
use crate::endpoint::fetch::{Selection, Target};
use crate::endpoint::gpu;
use crate::endpoint::lease::LeasedBytes;
use crate::publish::part::Part;

/// One read of a set.
pub struct PartRead<'a> {
    /// Which tensor.
    pub name: &'a str,
    /// Which of its elements.
    pub part: Part,
    /// With none, the part is read into a new tensor.
    pub into: Option<DescriptorMut<'a>>,
}

/// One read of a set to this rank's GPU.
pub struct GpuRead<'a> {
    /// Which tensor.
    pub name: &'a str,
    /// Which of its elements.
    pub part: Part,
    /// With none, the part is read into a new tensor.
    pub into: Option<&'a GpuArray>,
}

impl SetLease {
    /// Reads parts of its tensors, and gives in order those that have no destination. If any does not
    /// fit, nothing is read.
    pub fn read(&self, reads: Vec<PartRead<'_>>, wait: Wait<'_>) -> Result<Vec<Tensor>> {
        let select = |read: &PartRead<'_>| {
            let into = read.into.as_ref().map(|it| (it.dtype(), it.dims()));
            let part = self.find(read.name)?.select(&read.part, into)?;
            let fields = read.into.as_ref().and_then(DescriptorMut::fields);
            Fields::check_fit(part.shape.fields(), fields)
                .map_err(|error| part.lease.explain(error))?;
            Ok(part)
        };
        let parts = reads.iter().map(select).collect::<Result<Vec<_>>>()?;
        let (parts, reads) = without_repeats(parts, reads);
        let is_overlapping = overlapping(&reads);
        let mut together = Vec::new();
        let mut singly = Vec::new();
        let mut from_gpu = Vec::new();
        let mut results = 0;
        for ((part, read), is_overlapping) in parts.into_iter().zip(reads).zip(is_overlapping) {
            let result = results;
            results += usize::from(read.into.is_none());
            match read.into {
                Some(DescriptorMut::Gpu(_)) => bail!(Internal, "a read to a GPU is a `GpuRead`"),
                into if matches!(part.lease.bytes, LeasedBytes::OnGpu(_)) => {
                    from_gpu.push((result, part, into));
                }
                Some(DescriptorMut::Borrowed(array))
                    if is_overlapping || !array.is_contiguous() =>
                {
                    singly.push((part, array));
                }
                into => together.push((part, into)),
            }
        }
        let mut from_host = self.read_together(together, wait)?.into_iter();
        singly.into_iter().try_for_each(|(part, array)| self.read_singly(part, array, wait))?;
        let mut tensors = Vec::new();
        for (result, part, into) in from_gpu {
            tensors.extend(from_host.by_ref().take(result - tensors.len()));
            tensors.extend(read_from_gpu(part, into, wait)?);
        }
        tensors.extend(from_host);
        Ok(tensors)
    }

    /// As [`read`](Self::read), with more reads to this rank's GPU.
    pub fn read_with_gpu(
        &self,
        to_host: Vec<PartRead<'_>>,
        to_gpu: &[GpuRead<'_>],
        wait: Wait<'_>,
    ) -> Result<(Vec<Tensor>, Vec<GpuTensor>)> {
        let select = |read: &GpuRead<'_>| {
            read.into.map_or(Ok(()), GpuArray::check_destination)?;
            let into = read.into.map(|it| (it.dtype(), &**it.shape()));
            self.find(read.name)?.select(&read.part, into)
        };
        let parts = to_gpu.iter().map(select).collect::<Result<Vec<_>>>()?;
        let on_host = self.read(to_host, wait)?;
        let mut on_gpu = Vec::new();
        for (part, read) in parts.into_iter().zip(to_gpu) {
            match read.into {
                Some(array) => gpu::sets::read_to_array(part, array, wait)?,
                None => on_gpu.push(gpu::sets::read_to_new(part, wait)?),
            }
        }
        Ok((on_host, on_gpu))
    }

    /// Reads into contiguous host memory, of which no two overlap.
    fn read_together(
        &self,
        reads: Vec<(Selection<'_>, Option<DescriptorMut<'_>>)>,
        wait: Wait<'_>,
    ) -> Result<Vec<Tensor>> {
        let endpoint = &self.first.endpoint;
        let memory = endpoint.with_backpressure(wait);
        let fresh = reads
            .iter()
            .filter(|(_, into)| into.is_none())
            .map(|(part, _)| memory.allocate(part.bytes));
        let mut fresh = fresh.collect::<Result<Vec<_>>>()?.into_iter();
        let (parts, mut destinations): (Vec<_>, Vec<_>) = reads.into_iter().unzip();
        // They are declared first, so that they drop after the buffers that they wait for.
        let mut loans = Vec::new();
        let mut reads = Vec::new();
        for (part, into) in parts.into_iter().zip(&mut destinations) {
            let target = match into {
                Some(DescriptorMut::Owned(tensor)) => Target::Owned(tensor.take().1),
                Some(DescriptorMut::Borrowed(array)) => {
                    match array.lend_registered(&endpoint.0.arena) {
                        Some((buffer, loan)) => {
                            loans.push(loan);
                            Target::Owned(buffer)
                        }
                        None => Target::Borrowed(array.bytes_mut().unwrap_or_default()),
                    }
                }
                _ => Target::Owned(fresh.next().unwrap_or_default()),
            };
            reads.push((part, target));
        }
        let mut outcome = match &self.relay {
            Some(relay) => relay.fetch(&self.ids, &mut reads, wait),
            None => endpoint.fetch(&mut reads, wait),
        };
        let landed: Vec<(_, BufferMut)> =
            reads.into_iter().map(|(part, it)| (part, it.into_buffer())).collect();
        let mut tensors = Vec::new();
        let mut arrays = Vec::new();
        for ((part, buffer), into) in landed.into_iter().zip(destinations) {
            let ended = match into {
                Some(DescriptorMut::Owned(tensor)) if buffer.len() == part.bytes => {
                    tensor.restore(part.shape, buffer)
                }
                Some(DescriptorMut::Owned(tensor)) => endpoint.replace_buffer(tensor, part.shape),
                None if outcome.is_ok() => {
                    let tensor = raw::from_parts(part.lease.dtype(), part.shape, buffer.freeze());
                    tensor.map(|it| tensors.push(it)).map_err(|error| part.lease.explain(error))
                }
                Some(DescriptorMut::Borrowed(array)) => {
                    arrays.push(array);
                    Ok(())
                }
                _ => Ok(()),
            };
            outcome = outcome.and(ended);
        }
        drop(loans);
        outcome
            .and_then(|()| arrays.iter().try_for_each(|it| it.check_elements()))
            .map(|()| tensors)
    }

    fn read_singly(
        &self,
        part: Selection<'_>,
        mut array: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        if array.is_contiguous() {
            return self.read_together(vec![(part, Some(array.into()))], wait).map(drop);
        }
        // The bounce buffer starts as a copy, since placed blocks leave the rest as it is.
        let endpoint = &self.first.endpoint;
        let mut read = [(part, Target::Owned(array.pack(endpoint)?))];
        endpoint.fetch(&mut read, wait)?;
        read.into_iter().for_each(|(_, bounce)| array.unpack(&bounce.into_buffer()));
        Ok(())
    }

    /// The tensor with this name.
    pub fn find(&self, name: &str) -> Result<&SetTensor> {
        self.catalog.get(name).ok_or_else(|| {
            let set = self.first.name();
            let names = list_names(self.tensors().iter().map(SetTensor::name));
            error!(
                NotFound,
                "version {} of '{set:.80}' has no tensor '{name:.80}'; it has {names}",
                self.version
            )
        })
    }
}

/// Reads to the host a part of a tensor that is in its publisher's GPU memory.
fn read_from_gpu(
    mut part: Selection<'_>,
    into: Option<DescriptorMut<'_>>,
    wait: Wait<'_>,
) -> Result<Option<Tensor>> {
    let lease = part.lease;
    let fill = |part: &mut Selection<'_>, buffer: &mut [u8]| {
        let mut bytes = HostArray::of_mut_slice(&[buffer.len()], buffer)?;
        gpu::sets::read_to_host(part, bytes.as_mut()?, wait)
    };
    let read = || match into {
        Some(DescriptorMut::Borrowed(array)) => {
            gpu::sets::read_to_host(&mut part, array, wait).map(|()| None)
        }
        Some(DescriptorMut::Owned(tensor)) => {
            let (shape, mut buffer) = tensor.take();
            let filled = fill(&mut part, &mut buffer);
            tensor.restore(shape, buffer).and(filled).map(|()| None)
        }
        _ => {
            let mut buffer = lease.endpoint.with_backpressure(wait).allocate(part.bytes)?;
            fill(&mut part, &mut buffer)?;
            raw::from_parts(lease.dtype(), part.shape, buffer.freeze()).map(Some)
        }
    };
    read().map_err(|error| lease.explain(error))
}

/// By read, whether its destination may share bytes with another's, as tied weights do.
fn overlapping(reads: &[PartRead<'_>]) -> Vec<bool> {
    let extent = |(index, read): (usize, &PartRead<'_>)| match &read.into {
        Some(DescriptorMut::Borrowed(array)) => Some((array.extent(), index)),
        _ => None,
    };
    let mut extents = Vec::from_iter(reads.iter().enumerate().filter_map(extent));
    extents.sort_unstable_by_key(|(extent, _)| extent.start);
    let mut is_overlapping = vec![false; reads.len()];
    let mut furthest = (0, 0);
    for (extent, index) in extents {
        let (end, other) = furthest;
        if extent.start < end {
            is_overlapping[index] = true;
            is_overlapping[other] = true;
        }
        furthest = furthest.max((extent.end, index));
    }
    is_overlapping
}

/// Leaves out each read that would put the same bytes in the same memory as another, as with tied weights.
fn without_repeats<'a, 'b>(
    parts: Vec<Selection<'a>>,
    reads: Vec<PartRead<'b>>,
) -> (Vec<Selection<'a>>, Vec<PartRead<'b>>) {
    let mut last_into = HashMap::<_, usize>::default();
    let mut kept = (Vec::<Selection<'a>>::new(), Vec::new());
    for (part, read) in parts.into_iter().zip(reads) {
        if let Some(DescriptorMut::Borrowed(array)) = &read.into
            && array.is_contiguous()
        {
            let last = last_into.entry(array.extent()).or_insert(kept.0.len());
            if kept.0.get(*last).is_some_and(|it| is_same(it, &part)) {
                continue;
            }
            *last = kept.0.len();
        }
        kept.0.push(part);
        kept.1.push(read);
    }
    kept
}

/// Whether both read the same memory of the same ranks.
fn is_same(first: &Selection<'_>, second: &Selection<'_>) -> bool {
    let mut shards = first.shards.iter().zip(&second.shards);
    first.part == second.part
        && first.lease.shape() == second.lease.shape()
        && first.shards.len() == second.shards.len()
        && shards.all(|(one, other)| one.lease.has_same_bytes(other.lease))
}
