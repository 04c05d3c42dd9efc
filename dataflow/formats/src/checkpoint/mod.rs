//! TensorFlow's V2 checkpoints: [`Reader`], [`write()`] and [`merge()`].
//!
//! A checkpoint is named by a prefix. `PREFIX.index` is a sorted table from each tensor's name to
//! its dtype, shape, checksum and place in one of the shards, `PREFIX.data-00000-of-00002` and so
//! on. A partitioned tensor is stored as [`Slice`]s, each under a key of its own.
//!
//! Whatever is damaged gives a `DataLoss` error.

mod commit;
mod data;
mod index;
mod merge;
mod read;
mod slice;
mod store;
mod table;
mod write;

pub use self::index::{MAX_SHARDS, MAX_SLICES};
pub use self::merge::{Merge, merge};
pub use self::read::Reader;
pub use self::slice::Slice;
pub use self::store::{FileSystem, Store};
pub use self::table::MAX_INDEX_BYTES;
pub use self::write::{Item, write};

/// LevelDB's masked CRC-32C, which stays effective over data that itself contains CRCs.
fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}
