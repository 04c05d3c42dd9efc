//! Sets of tensors that are published under a version.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use tensorlane_base::{Context, Rank, Result, Wait, ensure, error, list_names};
use tensorlane_memory_registry::Home;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor, raw};
use tensorlane_transport::Span;

use super::Endpoint;
use super::lease::{Lease, Source};
use crate::key::{Key, check_name};
use crate::machine::gpu::is_on_gpu;
use crate::machine::{Publication, Set};
use crate::parcel::{Header, Parcel};
use crate::wire::{Version, Wanted};

/// The most tensors in a set.
const MAX_TENSORS: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest<'a> {
    version: u64,
    #[serde(borrow)]
    entries: Vec<Entry<'a>>,
}

#[derive(Serialize, Deserialize)]
struct Entry<'a> {
    name: &'a str,
    dtype: i32,
    dims: Vec<usize>,
    /// A region, an offset and a length.
    span: (u64, usize, usize),
}

impl Entry<'_> {
    /// What it says, if that holds together.
    fn checked(&self) -> Option<(Header, Span)> {
        let dtype = DType::from_code(self.dtype)?;
        let shape = Shape::new(&self.dims).ok()?;
        let (region, offset, len) = self.span;
        let span = Span { region, offset, len };
        let fits = dtype == DType::String || shape.bytes(dtype) == Ok(len);
        (fits && offset.checked_add(len).is_some() && !is_on_gpu(span))
            .then_some((Header { dtype, shape }, span))
    }
}

/// Reads `bytes` as the manifest of a set, and says whether it is sound.
#[cfg(feature = "fuzz")]
pub fn check(bytes: &[u8]) -> bool {
    let is_sound = |it: Manifest<'_>| it.entries.iter().all(|entry| entry.checked().is_some());
    postcard::from_bytes(bytes).is_ok_and(is_sound)
}

/// Manifests of no tensor, of one and of several.
#[cfg(feature = "fuzz")]
pub fn seeds() -> Vec<Vec<u8>> {
    let entry = |&(name, dtype, dims, len): &(&'static str, DType, &[usize], usize)| Entry {
        name,
        dtype: dtype as i32,
        dims: dims.into(),
        span: (1, 4096, len),
    };
    let all: [(_, _, &[usize], _); 3] = [
        ("w", DType::F32, &[2, 300], 2400),
        ("step", DType::I64, &[], 8),
        ("s", DType::String, &[1], 9),
    ];
    let manifest =
        |count| Manifest { version: 7, entries: all[..count].iter().map(entry).collect() };
    [0, 1, 3].map(|count| postcard::to_stdvec(&manifest(count)).expect("it serialises")).into()
}

/// A hold on one version of a set.
pub struct SetLease {
    /// Which.
    pub version: u64,
    /// In the order in which they were published. Each keeps the whole version.
    pub tensors: Vec<Lease>,
    by_name: HashMap<Box<str>, usize>,
    /// On the manifest.
    own: Lease,
}

impl Endpoint {
    /// Lets every rank read `tensors` under `name`, in place of whatever had that name.
    pub fn publish_set(&self, name: &str, version: u64, tensors: &[(&str, &Tensor)]) -> Result<()> {
        self.check_origin()?;
        let publication =
            self.gather(version, tensors).context(|| format!("publishing '{name:.80}'"))?;
        self.replace(name, publication)
    }

    fn gather(&self, version: u64, given: &[(&str, &Tensor)]) -> Result<Publication> {
        ensure!(
            given.len() <= MAX_TENSORS,
            ResourceExhausted,
            "a set has at most {MAX_TENSORS} tensors"
        );
        let mut names = HashSet::default();
        let mut regions = BTreeSet::new();
        for &(name, _) in given {
            check_name(name)?;
            ensure!(names.insert(name), InvalidArgument, "two tensors are named '{name:.80}'");
        }
        let mut entries = Vec::new();
        let mut tensors = Vec::new();
        for &(name, tensor) in given {
            // One manifest serves all readers, and those on this host cannot map adopted memory.
            let home = self.0.arena.home(raw::buffer(tensor).place());
            let tensor = if home.is_some_and(|it| it != Home::Adopted) {
                tensor.clone()
            } else {
                self.copy(tensor, self)?
            };
            let buffer = raw::buffer(&tensor);
            let dims = tensor.shape().to_vec();
            let place =
                buffer.place().ok_or_else(|| error!(Internal, "a copy is not in the arena"))?;
            regions.insert(place.region);
            entries.push(Entry {
                name,
                dtype: tensor.dtype() as i32,
                dims,
                span: (place.region, place.offset, buffer.len()),
            });
            tensors.push(tensor);
        }
        let bytes =
            postcard::to_stdvec(&Manifest { version, entries }).expect("a manifest serialises");
        let mut buffer = self.allocate(bytes.len())?;
        buffer.copy_from_slice(&bytes);
        let parcel = Parcel {
            header: Header { dtype: DType::U8, shape: Shape::new(&[bytes.len()])? },
            buffer: buffer.freeze(),
        };
        Ok(Publication {
            parcel,
            set: Some(Arc::new(Set { version, tensors, regions: regions.into_iter().collect() })),
        })
    }

    /// Takes a lease on a version of the set that `owner` publishes as `name`.
    pub fn lease_set(
        &self,
        owner: Rank,
        name: &str,
        version: Version,
        wait: Wait<'_>,
    ) -> Result<SetLease> {
        let (own, local) = self.find(owner, name, Wanted::Set(version), wait)?;
        let manifest = own.read(wait)?;
        let malformed = || {
            error!(Internal, "rank {owner}'s list of '{name:.80}' is malformed").caused_by(owner)
        };
        let Manifest { version, entries } =
            postcard::from_bytes(raw::buffer(&manifest)).map_err(|_| malformed())?;
        let by_name = entries.iter().map(|it| it.name.into()).zip(0..).collect();
        let lease = |(index, entry): (usize, Entry<'_>)| {
            let (header, span) = entry.checked()?;
            let source = match &own.source {
                Source::Remote(hold, _) => Source::Remote(hold.clone(), span),
                Source::Local(_) => {
                    Source::Local(local.as_ref()?.tensors.get(index)?.clone().into())
                }
            };
            let key = (&Key { name: entry.name, ..own.key.get() }).into();
            Some(Lease { endpoint: self.clone(), key, header, source })
        };
        let tensors = entries
            .into_iter()
            .enumerate()
            .map(lease)
            .collect::<Option<_>>()
            .ok_or_else(malformed)?;
        Ok(SetLease { version, tensors, by_name, own })
    }
}

impl SetLease {
    /// The index of the tensor with this name.
    pub fn find(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| {
            let set = self.own.name();
            let names = list_names(self.tensors.iter().map(Lease::name));
            error!(
                NotFound,
                "version {} of '{set:.80}' has no tensor '{name:.80}'; it has {names}",
                self.version
            )
        })
    }
}
