//! Safetensors files: named tensors behind a JSON header.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use ::safetensors::Dtype;
use ::safetensors::tensor::{Metadata, TensorInfo};
use tensorlane_base::{Context, Error, Result, ensure, error};
use tensorlane_tensor::{Allocator, DType, Heap, Shape, Tensor, raw};

use crate::read::Source;
use crate::write::replace;

/// The longest header, as in the format's reference implementation.
pub const MAX_HEADER_BYTES: usize = 100_000_000;

const DTYPES: [(DType, Dtype); 14] = [
    (DType::Bool, Dtype::BOOL),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Complex64, Dtype::C64),
];

/// Writes `tensors`, replacing the file atomically.
///
/// A name may be given twice for the same value. The format has no strings and no complex128.
pub fn write(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    write_all(path, tensors).context(|| path.display())
}

/// Reads every tensor, in the order of their names.
pub fn read(path: &Path, memory: &dyn Allocator) -> Result<Vec<(String, Tensor)>> {
    Source::open(path).and_then(|source| read_all(source, memory)).context(|| path.display())
}

fn write_all(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let mut by_name = BTreeMap::new();
    for (name, tensor) in tensors {
        ensure!(name != "__metadata__", InvalidArgument, "safetensors reserves the name '{name}'");
        let agrees = by_name.insert(name, tensor).is_none_or(|earlier| earlier == tensor);
        ensure!(agrees, InvalidArgument, "two different tensors are named '{name}'");
    }
    // The format allows no gaps, so the widest elements go first to keep every tensor aligned.
    let mut tensors = Vec::from_iter(by_name);
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));

    let mut entries = Vec::new();
    let mut end = 0;
    for &(name, tensor) in &tensors {
        let (_, dtype) =
            DTYPES.into_iter().find(|pair| pair.0 == tensor.dtype()).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "'{name}' is {tensor:?}, a dtype that safetensors cannot hold"
                )
            })?;
        let data_offsets = (end, end + raw::buffer(tensor).len());
        end = data_offsets.1;
        let shape = tensor.shape().to_vec();
        entries.push((name.clone(), TensorInfo { dtype, shape, data_offsets }));
    }
    let metadata = Metadata::new(None, entries).map_err(invalid)?;
    let mut header = serde_json::to_vec(&metadata).map_err(invalid)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let len = check_header(header.len())?.to_le_bytes();
    let data = tensors.iter().map(|(_, tensor)| &**raw::buffer(tensor));
    replace(path, [&len[..], &header].into_iter().chain(data))
}

fn read_all(mut source: Source, memory: &dyn Allocator) -> Result<Vec<(String, Tensor)>> {
    let len = bytemuck::pod_read_unaligned(&source.take(8, "the header's length", &Heap)?);
    let header = source.take(check_header(len)?, "the header", &Heap)?;
    // Deserialising checks that the tensors follow one another and fit their shapes.
    let metadata: Metadata = serde_json::from_slice(&header).map_err(invalid)?;
    let mut entries = Vec::from_iter(metadata.tensors());
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let mut tensors = BTreeMap::new();
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in entries {
        let (dtype, _) = DTYPES.into_iter().find(|pair| pair.1 == *dtype).ok_or_else(|| {
            error!(Unimplemented, "'{name}' has the dtype {dtype:?}, which is not supported")
        })?;
        let data = source.take(end - start, &format!("'{name}'"), memory)?;
        tensors.insert(name, raw::from_parts(dtype, Shape::new(shape)?, data.freeze())?);
    }
    Ok(tensors.into_iter().collect())
}

fn check_header(len: usize) -> Result<usize> {
    let too_long = || invalid(format_args!("{len} bytes long; the most is {MAX_HEADER_BYTES}"));
    if len <= MAX_HEADER_BYTES { Ok(len) } else { Err(too_long()) }
}

fn invalid(why: impl Display) -> Error {
    error!(InvalidArgument, "not a valid safetensors header: {:.200}", why.to_string())
}
