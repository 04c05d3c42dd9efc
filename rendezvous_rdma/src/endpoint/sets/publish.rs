//! Publishing a version of a set.

use std::io;

use foldhash::{HashMap, HashSet};
use tensorlane_base::{Context, Result, Wait, ensure};
use tensorlane_memory_registry::{Descriptor, GpuArray};
use tensorlane_tensor::{Tensor, raw};

use crate::endpoint::gpu;
use crate::endpoint::handle::Endpoint;
use crate::endpoint::send::copy_of;
use crate::held::{Edition, Publication};
use crate::key::check_name;
use crate::parcel::Header;
use crate::publish::block::Shard;
use crate::publish::manifest::whole_of;
use crate::publish::set::{Label, Listed, publication_of};

/// The most tensors in a set.
const MAX_TENSORS: usize = 1 << 20;
/// The most versions of a set that may be kept.
const MAX_KEPT: usize = 1 << 10;

/// The memory of a tensor to publish in a set.
#[derive(Clone, Copy)]
pub enum SetMember<'a> {
    /// It will be in host memory.
    Host(Descriptor<'a>),
    /// It is copied within the GPU, on its caller's stream.
    Gpu(&'a GpuArray),
}

/// A tensor to publish in a set.
pub struct SetEntry<'a> {
    /// No other in the set may have it.
    pub name: &'a str,
    /// Its elements. Entries that have the same [`GpuArray`] share one copy of it.
    pub member: SetMember<'a>,
    /// Its place in a larger tensor, if it has one.
    pub shard: Option<Shard>,
    /// For a binding, how the bytes stand for a value that is no tensor. Otherwise it is empty.
    pub encoding: &'a str,
}

impl<'a> SetEntry<'a> {
    /// A whole tensor.
    pub fn new(name: &'a str, member: SetMember<'a>) -> Self {
        Self { name, member, shard: None, encoding: "" }
    }

    fn check(&self) -> Result<()> {
        check_name(self.name)?;
        let Some(shard) = &self.shard else { return Ok(()) };
        let header = match self.member {
            SetMember::Host(it) => Header { dtype: it.dtype(), shape: it.shape().clone() },
            SetMember::Gpu(array) => gpu::header_of(array),
        };
        whole_of(&header, shard).map(drop).context(|| format!("'{:.80}'", self.name))
    }
}

impl Endpoint {
    /// Lets every rank read `entries` under `name`. The last `keep` versions stay published, with this one.
    /// `wait` bounds the wait for room on the GPU.
    pub fn publish_set(
        &self,
        name: &str,
        version: u64,
        keep: usize,
        entries: &[SetEntry<'_>],
        wait: Wait<'_>,
    ) -> Result<()> {
        self.check_origin()?;
        let publish = || {
            ensure!(
                (1..=MAX_KEPT).contains(&keep),
                InvalidArgument,
                "keep must be from 1 to {MAX_KEPT}, but is {keep}"
            );
            let id = getrandom::u64().map_err(io::Error::from)?;
            let publication = self.gather(Edition { version, id, keep }, entries, wait)?;
            self.replace(name, Some(publication)).map(drop)
        };
        publish().context(|| format!("publishing '{name:.80}'"))
    }

    fn gather<'a>(
        &self,
        edition: Edition,
        given: &[SetEntry<'a>],
        wait: Wait<'_>,
    ) -> Result<Publication> {
        ensure!(
            given.len() <= MAX_TENSORS,
            ResourceExhausted,
            "a set has at most {MAX_TENSORS} tensors"
        );
        let mut names = HashSet::default();
        let mut arrays = Vec::new();
        let mut index_of = HashMap::default();
        for entry @ SetEntry { name, member, .. } in given {
            entry.check()?;
            ensure!(names.insert(name), InvalidArgument, "two tensors are named '{name:.80}'");
            if let SetMember::Gpu(array) = *member {
                index_of.entry(std::ptr::from_ref(array)).or_insert_with(|| {
                    arrays.push(array);
                    arrays.len() - 1
                });
            }
        }
        let gathered =
            (!arrays.is_empty()).then(|| gpu::sets::gather(self, &arrays, wait)).transpose()?;
        let (on_gpu, spans) = gathered.unzip();
        let spans = spans.unwrap_or_default();
        let listed = |entry: &SetEntry<'a>| {
            let listed = match entry.member {
                SetMember::Host(tensor) => Listed::Host(self.registered(tensor)?),
                SetMember::Gpu(array) => {
                    Listed::Gpu(gpu::header_of(array), spans[index_of[&std::ptr::from_ref(array)]])
                }
            };
            let SetEntry { name, encoding, .. } = *entry;
            Ok((Label { name, shard: entry.shard.clone(), encoding }, listed))
        };
        let named = given.iter().map(listed).collect::<Result<_>>()?;
        publication_of(&self.0.arena, self, edition, named, on_gpu)
    }

    /// The tensor, or else a copy of it that is in the arena however small it is.
    fn registered(&self, source: Descriptor<'_>) -> Result<Tensor> {
        if let Descriptor::Owned(tensor) = source
            && self.0.arena.home(raw::buffer(tensor).place()).is_some()
        {
            return Ok(tensor.clone());
        }
        let copy = copy_of(source, self, Wait::FOREVER)?;
        match raw::buffer(&copy).place() {
            Some(_) => Ok(copy),
            None => copy_of((&copy).into(), self, Wait::FOREVER),
        }
    }
}
