//! Helpers for the readers, which fill memory from files whose headers cannot be trusted.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Result, ensure, error};
use tensorlane_tensor::{Allocator, BufferMut};

/// The most strings in a tensor from a file or a message. Empty strings can take no space there, so
/// the input's length does not bound their number.
const MAX_STRINGS: usize = 100_000_000;

/// A file or a pipe, read from start to end.
pub struct Source {
    reader: BufReader<File>,
    /// The bytes not yet read, unless this is a pipe.
    left: Option<u64>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), InvalidArgument, "this is a folder; name a file");
        Ok(Self {
            reader: BufReader::new(file),
            left: metadata.is_file().then_some(metadata.len()),
        })
    }

    /// Reads the next `len` bytes, which errors call `what`. A short file is refused before any
    /// allocation.
    pub fn take(&mut self, len: usize, what: &str, memory: &dyn Allocator) -> Result<BufferMut> {
        let cut_short = |left: &str| {
            error!(InvalidArgument, "the file is cut short: {what} takes {len} bytes, but {left}")
        };
        if let Some(left) = &mut self.left {
            let rest = left.checked_sub(len as u64);
            *left = rest.ok_or_else(|| cut_short(&format!("only {left} are left")))?;
        }
        let mut buffer = BufferMut::new(memory, len)?;
        match self.reader.read_exact(&mut buffer) {
            Ok(()) => Ok(buffer),
            Err(e) if e.kind() == io::ErrorKind::UnexpectedEof => Err(cut_short("fewer are left")),
            Err(error) => Err(error.into()),
        }
    }

    /// Reads the rest of the file. Fails if that is more than `limit` bytes.
    pub fn rest(self, limit: usize) -> Result<Vec<u8>> {
        let check = |len: usize| {
            let most = show_bytes(limit);
            ensure!(len <= limit, InvalidArgument, "the file is larger than the limit of {most}");
            Ok(len)
        };
        let mut bytes = reserve(check(self.left.unwrap_or(0) as usize)?)?;
        check(self.reader.take(limit as u64 + 1).read_to_end(&mut bytes)?)?;
        Ok(bytes)
    }
}

/// A whole file of UTF-8 text, of at most `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    String::from_utf8(Source::open(path)?.rest(limit)?)
        .map_err(|why| error!(InvalidArgument, "this is not UTF-8 text: {why}"))
}

/// An empty vector with capacity for `count` items. Fails instead of aborting if memory is short.
pub fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(count).map_err(|_| {
        let bytes = show_bytes(count.saturating_mul(size_of::<T>()));
        error!(ResourceExhausted, "cannot allocate {bytes}")
    })?;
    Ok(items)
}

/// An empty vector with capacity for the `count` strings of a tensor.
pub fn reserve_strings<'a>(count: usize) -> Result<Vec<&'a [u8]>> {
    let fits = count <= MAX_STRINGS;
    ensure!(fits, InvalidArgument, "a tensor has {count} strings; the most is {MAX_STRINGS}");
    reserve(count)
}

/// Makes any byte that is not zero a 1, which is how NumPy and C read a bool.
pub fn normalise_bools(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
}

/// Reads a whole file of at most `limit` bytes.
pub fn read_bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    Source::open(path)?.rest(limit)
}
