//! The messages that `build.rs` generates from `proto/`.

#![allow(missing_docs, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
