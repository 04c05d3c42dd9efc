//! The manifest of a set: its version, and each tensor's name, type and place.

use serde::{Deserialize, Serialize};
use tensorlane_tensor::{DType, Fields, Shape};
use tensorlane_transport::Span;

use crate::parcel::Header;

#[derive(Serialize, Deserialize)]
pub struct Manifest<'a> {
    pub version: u64,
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
        (fits && offset.checked_add(len).is_some()).then_some((Header { dtype, shape }, span))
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
        fields: "",
        span: (1, 4096, len),
        is_on_gpu: name == "step",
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
