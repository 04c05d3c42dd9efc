//! NumPy's `.npy` files.

mod header;

use std::path::Path;

use tensorlane_base::{Context, Result, error};
use tensorlane_tensor::{Allocator, BufferMut, DType, Heap, Tensor, raw};

pub use self::header::MAX_HEADER_BYTES;
use self::header::{Header, Item};
use crate::read::{Source, normalise_bools, reserve_strings};
use crate::write::replace;

/// Reads an array of numbers, bools or strings, in either order and of either endianness.
///
/// Unicode strings become UTF-8.
pub fn read(path: &Path, memory: &dyn Allocator) -> Result<Tensor> {
    Source::open(path).and_then(|source| read_array(source, memory)).context(|| path.display())
}

/// Writes a tensor of any dtype but string and bfloat16, replacing the file atomically.
pub fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    header::emit(tensor.dtype(), tensor.shape())
        .and_then(|header| replace(path, [&header, tensor.as_bytes()?]))
        .context(|| path.display())
}

fn read_array(mut source: Source, memory: &dyn Allocator) -> Result<Tensor> {
    let Header { item, width, big_endian, fortran_order, shape } = Header::read(&mut source)?;
    let len = shape.elements().checked_mul(width);
    let len = len.ok_or_else(|| error!(InvalidArgument, "the shape {shape} has too many bytes"))?;
    let what = format!("an array of shape {shape}");

    // Strings are repacked afterwards, so only numbers are read straight into the caller's memory.
    let allocator = if matches!(item, Item::Number(_)) { memory } else { &Heap };
    let mut data = if fortran_order && len > 0 {
        to_row_major(&source.take(len, &what, &Heap)?, &shape, width, allocator)?
    } else {
        source.take(len, &what, allocator)?
    };
    if big_endian {
        let word = match item {
            Item::Number(DType::Complex64 | DType::Complex128) => width / 2,
            Item::Number(_) => width,
            Item::Bytes => 1,
            Item::Unicode => 4,
        };
        data.chunks_exact_mut(word).for_each(<[u8]>::reverse);
    }
    match item {
        Item::Number(dtype) => {
            if dtype == DType::Bool {
                normalise_bools(&mut data);
            }
            return raw::from_parts(dtype, shape, data.freeze());
        }
        Item::Unicode => data.chunks_exact_mut(width.max(1)).try_for_each(to_utf8)?,
        Item::Bytes => {}
    }
    let mut strings = reserve_strings(shape.elements())?;
    strings.extend((0..shape.elements()).map(|i| {
        let padded = &data[i * width..][..width];
        &padded[..padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }));
    raw::from_strings(memory, &shape, &strings)
}

/// Reorders elements of `width` bytes that were stored with their first index varying fastest.
fn to_row_major(
    data: &[u8],
    dims: &[usize],
    width: usize,
    memory: &dyn Allocator,
) -> Result<BufferMut> {
    let mut out = BufferMut::new(memory, data.len())?;
    let strides = dims.iter().scan(width, |next, dim| Some(std::mem::replace(next, *next * dim)));
    let mut axes: Vec<_> =
        dims.iter().zip(strides).map(|(&dim, stride)| (0, dim, stride)).collect();
    let mut from = 0;
    for element in out.chunks_exact_mut(width) {
        element.copy_from_slice(&data[from..][..width]);
        for (index, dim, stride) in axes.iter_mut().rev() {
            if *index + 1 < *dim {
                *index += 1;
                from += *stride;
                break;
            }
            from -= std::mem::take(index) * *stride;
        }
    }
    Ok(out)
}

/// Rewrites little-endian UTF-32 in place, as UTF-8 padded with zeros. UTF-8 is never longer.
fn to_utf8(string: &mut [u8]) -> Result<()> {
    let mut end = 0;
    for i in 0..string.len() / 4 {
        let code = u32::from_le_bytes(string.as_chunks().0[i]);
        let character = char::from_u32(code)
            .ok_or_else(|| error!(InvalidArgument, "U+{code:04X} is not a Unicode character"))?;
        end += character.encode_utf8(&mut string[end..]).len();
    }
    string[end..].fill(0);
    Ok(())
}
