//! The library that `tensorlane soft-roce` preloads. It defines the calls of libibverbs and
//! librdmacm, over the adapter of `tensorlane_soft_roce`, and so takes their place.
//!
//! `verbs` and `cm` convert and check arguments. `runtime` holds the process's adapter, and
//! `service` drives it while the program does not. `interpose` answers programs that open those
//! libraries by name, or look for a device in sysfs. This crate must not know the wire format.
//!
//! # Safety
//!
//! Every exported function has the contract of its manual page in rdma-core: a pointer is null or
//! points to what its type says, and an object is not used once it has been destroyed.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod channel;
mod cm;
mod connections;
mod interpose;
mod objects;
mod profile;
mod refusal;
mod runtime;
mod service;
mod state;
mod verbs;
