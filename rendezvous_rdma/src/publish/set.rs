//! Making the publication of a set, and its copy for readers that can only map the arena.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Result, error};
use tensorlane_memory_registry::{Arena, Home};
use tensorlane_tensor::{Allocator, Fields, Tensor, raw};
use tensorlane_transport::{Span, copy_piece};

use super::block::Shard;
use super::manifest::{Entry, Manifest};
use crate::held::{Edition, GpuMemory, Publication, Set};
use crate::parcel::{Header, Parcel};

/// One tensor of a set.
pub enum Listed {
    /// In one of the arena's regions.
    Host(Tensor),
    /// In the set's block of GPU memory.
    Gpu(Header, Span),
}

/// What a manifest says of a tensor beside its type and its place in memory.
#[derive(Clone)]
pub struct Label<'a> {
    pub name: &'a str,
    pub shard: Option<Shard>,
    pub encoding: &'a str,
}

/// Lists a set's tensors. The manifest's bytes come from `memory`.
pub fn publication_of(
    arena: &Arena,
    memory: &dyn Allocator,
    edition: Edition,
    named: Vec<(Label<'_>, Listed)>,
    on_gpu: Option<Arc<dyn GpuMemory>>,
) -> Result<Publication> {
    let mut entries = Vec::new();
    let mut tensors = Vec::new();
    let mut regions = BTreeSet::new();
    let mut is_in_chunks = true;
    for (label, listed) in &named {
        let (dtype, shape, span) = match listed {
            Listed::Gpu(header, span) => (header.dtype, &header.shape, *span),
            Listed::Host(tensor) => {
                let buffer = raw::buffer(tensor);
                let place =
                    buffer.place().ok_or_else(|| error!(Internal, "a copy is not in the arena"))?;
                if regions.insert(place.region) {
                    is_in_chunks &= arena.home(Some(place)) == Some(Home::Chunk);
                }
                tensors.push(tensor.clone());
                let span = Span { region: place.region, offset: place.offset, len: buffer.len() };
                (tensor.dtype(), raw::shape(tensor), span)
            }
        };
        entries.push(Entry {
            name: label.name,
            shard: label.shard.clone(),
            encoding: label.encoding,
            dtype: dtype as i32,
            dims: shape.to_vec(),
            fields: shape.fields().map_or("", Fields::as_str),
            span: (span.region, span.offset, span.len),
            is_on_gpu: matches!(listed, Listed::Gpu(..)),
        });
    }
    let manifest = Manifest { version: edition.version, id: edition.id, entries };
    let bytes = postcard::to_stdvec(&manifest).expect("a manifest serialises");
    let mut buffer = memory.allocate(bytes.len())?;
    buffer.copy_from_slice(&bytes);
    let parcel = Parcel { header: Header::of_bytes(bytes.len())?, buffer: buffer.freeze() };
    let regions = regions.into_iter().collect();
    let set =
        Set { edition, tensors, on_gpu, regions, is_in_chunks, copy_in_chunks: Mutex::default() };
    Ok(Publication { parcel, set: Some(Arc::new(set)) })
}

/// The same set with every tensor in a chunk. The first call copies the others, which is slow.
pub fn in_chunks(arena: &Arena, publication: &Publication) -> Result<Publication> {
    let Some(set) = &publication.set else { return Ok(publication.clone()) };
    let mut copy = set.copy_in_chunks.lock();
    if let Some(copy) = &*copy {
        return Ok(copy.clone());
    }
    let malformed = || error!(Internal, "this rank's own manifest is malformed");
    let manifest: Manifest<'_> =
        postcard::from_bytes(&publication.parcel.buffer).map_err(|_| malformed())?;
    let in_chunk = |tensor: &Tensor| {
        let bytes = raw::buffer(tensor);
        if arena.home(bytes.place()) == Some(Home::Chunk) {
            return Ok(tensor.clone());
        }
        let mut buffer = arena.allocate(bytes.len())?;
        copy_piece(&mut buffer, bytes, bytes.len());
        raw::from_parts(tensor.dtype(), raw::shape(tensor).clone(), buffer.freeze())
    };
    let mut tensors = set.tensors.iter();
    let mut named = Vec::new();
    for entry in &manifest.entries {
        let listed = match entry.checked().ok_or_else(malformed)? {
            (header, span) if entry.is_on_gpu => Listed::Gpu(header, span),
            _ => Listed::Host(in_chunk(tensors.next().ok_or_else(malformed)?)?),
        };
        let Entry { name, encoding, .. } = *entry;
        named.push((Label { name, shard: entry.shard.clone(), encoding }, listed));
    }
    Ok(copy.insert(publication_of(arena, arena, set.edition, named, set.on_gpu.clone())?).clone())
}
