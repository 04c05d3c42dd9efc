//! The header of an `.npy` file: a magic string, a version, and a Python dictionary.

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_tensor::{DType, Heap, Shape};

use crate::read::Source;

/// The longest header. One with 64 dimensions takes under 2 KiB.
pub const MAX_HEADER_BYTES: usize = 1 << 20;

const MAGIC: &[u8] = b"\x93NUMPY";

const CODES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("c8", DType::Complex64),
    ("c16", DType::Complex128),
];

/// The type of the file's elements.
#[derive(Clone, Copy)]
pub enum Item {
    Number(DType),
    /// Bytes, padded with zeros.
    Bytes,
    /// UTF-32, padded with zeros.
    Unicode,
}

pub struct Header {
    pub item: Item,
    /// The bytes in one element.
    pub width: usize,
    pub big_endian: bool,
    pub fortran_order: bool,
    pub shape: Shape,
}

impl Header {
    pub fn read(source: &mut Source) -> Result<Self> {
        let start = source.take(MAGIC.len() + 2, "the start of an .npy header", &Heap)?;
        let length_bytes = match start.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            Some([major, minor]) => {
                bail!(InvalidArgument, ".npy version {major}.{minor} is unknown; we read 1 to 3")
            }
            _ if start.starts_with(b"PK") => {
                bail!(InvalidArgument, "this is an .npz archive; save one array with numpy.save")
            }
            _ => bail!(InvalidArgument, "not an .npy file; write one with numpy.save"),
        };
        let len = source.take(length_bytes, "the header's length", &Heap)?;
        let len = len.iter().rfold(0, |len, &byte| len << 8 | usize::from(byte));
        let fits = len <= MAX_HEADER_BYTES;
        ensure!(
            fits,
            InvalidArgument,
            "the header has {len} bytes; the most is {MAX_HEADER_BYTES}"
        );
        // Only the names of a structured dtype's fields can be other than ASCII.
        Self::parse(&String::from_utf8_lossy(&source.take(len, "the header", &Heap)?))
    }

    fn parse(dictionary: &str) -> Result<Self> {
        let value = |key: &str| {
            let after = |quote| dictionary.split_once(&format!("{quote}{key}{quote}"));
            let (_, rest) = after('\'').or_else(|| after('"'))?;
            Some(rest.trim_start().strip_prefix(':')?.trim_start())
        };
        let bad = |key| error!(InvalidArgument, "the .npy header has no valid '{key}'");

        let descr = value("descr").ok_or_else(|| bad("descr"))?;
        let plain = !descr.starts_with(['[', '(']);
        ensure!(
            plain,
            InvalidArgument,
            "a structured array is not a tensor; save one of its fields"
        );
        let descr = descr.split(['\'', '"']).nth(1).ok_or_else(|| bad("descr"))?;
        let (item, width) = item(descr.trim_start_matches(['<', '>', '|', '=']))?;

        let fortran_order = match value("fortran_order") {
            Some(rest) if rest.starts_with("True") => true,
            Some(rest) if rest.starts_with("False") => false,
            _ => return Err(bad("fortran_order")),
        };
        let shape = Shape::new(&value("shape").and_then(dims).ok_or_else(|| bad("shape"))?)?;
        Ok(Self { item, width, big_endian: descr.starts_with('>'), fortran_order, shape })
    }
}

fn item(code: &str) -> Result<(Item, usize)> {
    let number = CODES.iter().find(|(known, _)| *known == code);
    let found = number.and_then(|&(_, dtype)| Some((Item::Number(dtype), dtype.size()?)));
    let length = |kind| Some(code.strip_prefix(kind)?.parse::<u32>().ok()? as usize);
    let found = found
        .or_else(|| Some((Item::Bytes, length('S')?)))
        .or_else(|| Some((Item::Unicode, length('U')? * 4)));
    found.ok_or_else(|| {
        let what = if code.starts_with('O') { "pickled Python objects" } else { "elements" };
        let advice = "convert them with astype to a number, bool or string dtype";
        error!(InvalidArgument, "cannot read {what} of NumPy dtype '{code:.20}'; {advice}")
    })
}

/// Reads a tuple such as `(3, 4)`, `(3,)` or, from Python 2, `(3L, 4L)`.
fn dims(text: &str) -> Option<Vec<usize>> {
    let (tuple, _) = text.strip_prefix('(')?.split_once(')')?;
    let dims = tuple.trim().split_terminator(',');
    dims.map(|dim| dim.trim().trim_end_matches('L').parse().ok()).collect()
}

/// The version 1 header of a little-endian array in row-major order.
pub fn emit(dtype: DType, dims: &[usize]) -> Result<Vec<u8>> {
    let Some((code, _)) = CODES.iter().find(|(_, known)| *known == dtype) else {
        bail!(InvalidArgument, "cannot write a {dtype} tensor as .npy");
    };
    let dims: String = dims.iter().map(|dim| format!("{dim}, ")).collect();
    let dictionary = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({dims})}}");
    // The data starts on a multiple of 64 bytes.
    let prefix = MAGIC.len() + 4;
    let len = (prefix + dictionary.len() + 1).next_multiple_of(64) - prefix;
    let padded = format!("{dictionary:0$}\n", len - 1);
    Ok([MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat())
}
