//! The manifest of a set: its version, and each tensor's name, type and place.

use serde::{Deserialize, Serialize};
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::{DType, Fields, Shape};
use tensorlane_transport::Span;

use super::block::Shard;
use crate::parcel::Header;

#[derive(Serialize, Deserialize)]
pub struct Manifest<'a> {
    pub version: u64,
    /// Tells it from any other publication, even one with the same name and version.
    pub id: u64,
    #[serde(borrow)]
    pub entries: Vec<Entry<'a>>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub dtype: i32,
    pub dims: Vec<usize>,
    /// Those of its records, or nothing.
    pub fields: &'a str,
    /// A region, an offset and a length.
    pub span: (u64, usize, usize),
    /// Whether that region is a GPU's.
    pub is_on_gpu: bool,
    pub shard: Option<Shard>,
    /// How its bytes stand for a value that is no tensor, or nothing. Only bindings know the encodings.
    pub encoding: &'a str,
}

impl Entry<'_> {
    /// What it says, if that holds together.
    pub fn checked(&self) -> Option<(Header, Span)> {
        let dtype = DType::from_number(self.dtype)?;
        let fields = Fields::new(self.fields).ok()?.filter(|_| dtype == DType::Record);
        let shape = Shape::new(&self.dims).ok()?.with_fields(fields.as_ref());
        let (region, offset, len) = self.span;
        let span = Span { region, offset, len };
        let fits = (dtype == DType::String && !self.is_on_gpu) || shape.bytes(dtype) == Ok(len);
        let header = Header { dtype, shape };
        let is_placed = self.shard.as_ref().is_none_or(|shard| whole_of(&header, shard).is_ok());
        (fits && is_placed && offset.checked_add(len).is_some()).then_some((header, span))
    }
}

/// The type of the tensor of which one of the type `header` is this shard.
pub fn whole_of(header: &Header, shard: &Shard) -> Result<Header> {
    let Header { dtype, shape } = header;
    ensure!(
        ![DType::String, DType::Record].contains(dtype),
        InvalidArgument,
        "a tensor of the dtype {dtype} cannot be sharded"
    );
    shard.block(shape)?;
    let shape = Shape::new(&shard.whole)?;
    shape.bytes(*dtype)?;
    Ok(Header { dtype: *dtype, shape })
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
        fields: "",
        span: (1, 4096, len),
        is_on_gpu: name == "step",
        shard: (name == "w").then(|| Shard::new([2, 0], [4, 300])),
        encoding: "",
    };
    let all: [(_, _, &[usize], _); 3] = [
        ("w", DType::F32, &[2, 300], 2400),
        ("step", DType::I64, &[], 8),
        ("s", DType::String, &[1], 9),
    ];
    let manifest =
        |count| Manifest { version: 7, id: 1, entries: all[..count].iter().map(entry).collect() };
    [0, 1, 3].map(|count| postcard::to_stdvec(&manifest(count)).expect("it serialises")).into()
}
