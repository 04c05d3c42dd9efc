//! Elements that are moved as they are. Each holds its bits, and has no arithmetic.

use bytemuck::{Pod, Zeroable};

macro_rules! bits {
    ($($(#[$doc:meta])+ $name:ident;)+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);
    )+};
}

bits! {
    /// The bits of a `float8_e5m2`.
    F8E5M2;
    /// The bits of a `float8_e4m3fn`.
    F8E4M3Fn;
    /// The bits of a `float8_e4m3fnuz`.
    F8E4M3Fnuz;
    /// The bits of a `float8_e4m3b11fnuz`.
    F8E4M3B11Fnuz;
    /// The bits of a `float8_e5m2fnuz`.
    F8E5M2Fnuz;
    /// The bits of a `float8_e4m3`.
    F8E4M3;
    /// The bits of a `float8_e3m4`.
    F8E3M4;
    /// The bits of a `float8_e8m0fnu`.
    F8E8M0Fnu;
    /// One byte of a record, such as a C struct or an element of a NumPy structured array.
    ///
    /// The last axis of a tensor of these is the bytes of one record.
    RecordByte;
}
