//! Whole jobs of real processes. Each test starts copies of this program as its ranks.

mod any_source;
mod attaching;
mod binding;
mod callbacks;
mod cancelling;
mod collectives;
mod coordination;
#[path = "../support/cuda/mod.rs"]
mod cuda;
mod debugging;
mod eager;
mod exiting;
mod faults;
mod fork;
mod gpu;
mod graphs;
mod guests;
mod harness;
mod heartbeats;
mod hosts;
mod joining;
mod leaving;
mod libfabric;
mod library_sessions;
mod limits;
mod machine;
#[path = "../support/network.rs"]
mod network;
mod numa;
mod outages;
mod rails;
mod resources;
mod restarts;
mod serving;
mod sets;
mod several;
mod shards;
mod shm;
#[path = "../support/skip.rs"]
mod skip;
mod slices;
mod soak;
mod soft_roce;
mod tcp;
mod tensors;
mod transfers;
mod verbs;
mod waiting;
mod worlds;
