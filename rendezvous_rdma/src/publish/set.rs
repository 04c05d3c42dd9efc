//! Making the publication of a set, and its copy for readers that can only map the arena.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Result, error};
use tensorlane_memory_registry::{Arena, Home};
use tensorlane_tensor::{Allocator, Tensor, raw};
use tensorlane_transport::copy_piece;

use super::manifest::{Entry, Manifest};
use crate::held::{Publication, Set};
use crate::parcel::{Header, Parcel};

/// Lists tensors that are in `arena`'s regions. The manifest's bytes come from `memory`.
pub fn publication_of(
    arena: &Arena,
    memory: &dyn Allocator,
    version: u64,
    named: Vec<(&str, Tensor)>,
) -> Result<Publication> {
    let mut entries = Vec::new();
    let mut regions = BTreeSet::new();
    let mut is_in_chunks = true;
    for (name, tensor) in &named {
        let buffer = raw::buffer(tensor);
        let place = buffer.place().ok_or_else(|| error!(Internal, "a copy is not in the arena"))?;
        if regions.insert(place.region) {
            is_in_chunks &= arena.home(Some(place)) == Some(Home::Chunk);
        }
        entries.push(Entry {
            name,
            dtype: tensor.dtype() as i32,
            dims: tensor.shape().to_vec(),
            fields: tensor.fields().unwrap_or_default(),
            span: (place.region, place.offset, buffer.len()),
        });
    }
    let bytes = postcard::to_stdvec(&Manifest { version, entries }).expect("a manifest serialises");
    let mut buffer = memory.allocate(bytes.len())?;
    buffer.copy_from_slice(&bytes);
    let parcel = Parcel { header: Header::of_bytes(bytes.len())?, buffer: buffer.freeze() };
    let regions = regions.into_iter().collect();
    let tensors = named.into_iter().map(|(_, tensor)| tensor).collect();
    let set = Set { version, tensors, regions, is_in_chunks, copy_in_chunks: Mutex::default() };
    Ok(Publication { parcel, set: Some(Arc::new(set)) })
}

/// The same set with every tensor in a chunk. The first call copies the others, which is slow.
pub fn in_chunks(arena: &Arena, publication: &Publication) -> Result<Publication> {
    let Some(set) = &publication.set else { return Ok(publication.clone()) };
    let mut copy = set.copy_in_chunks.lock();
    if let Some(copy) = &*copy {
        return Ok(copy.clone());
    }
    let manifest: Manifest<'_> = postcard::from_bytes(&publication.parcel.buffer)
        .map_err(|_| error!(Internal, "this rank's own manifest is malformed"))?;
    let in_chunk = |tensor: &Tensor| {
        let bytes = raw::buffer(tensor);
        if arena.home(bytes.place()) == Some(Home::Chunk) {
            return Ok(tensor.clone());
        }
        let mut buffer = arena.allocate(bytes.len())?;
        copy_piece(&mut buffer, bytes, bytes.len());
        raw::from_parts(tensor.dtype(), raw::shape(tensor).clone(), buffer.freeze())
    };
    let named = manifest.entries.iter().zip(&set.tensors);
    let named = named.map(|(entry, it)| Ok((entry.name, in_chunk(it)?))).collect::<Result<_>>()?;
    Ok(copy.insert(publication_of(arena, arena, set.version, named)?).clone())
}
