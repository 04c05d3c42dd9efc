//! The C library. `include/tensorlane.h` is generated from these files, in the order of the modules here, and
//! their doc comments are its comments.
//!
//! It converts arguments and results for the calls of the `tensorlane` crate, and holds no transfer logic.
//! Every function runs inside [`status::call`], which keeps errors and panics on this side. A handle is a
//! number in a [`handles::Table`], so a wrong one is never followed.
//!
//! Only C calls these functions, and so only C makes their arguments. Its contract, on which each `unsafe` here
//! rests, is that a pointer is NULL or points to what the header says, for as long as that says.
#![allow(non_camel_case_types, reason = "they are C's names")]
#![allow(unsafe_code)]

mod arguments;
mod handles;
mod outputs;

mod status;

mod dtypes;

mod array;

mod join;

mod world;

mod turnover;

mod tensor;

mod envelope;

mod send;

mod receive;

mod pending;

mod published;

mod group;

mod collective;

mod calls;

mod started;
