//! Dataflow graphs. A [`Graph`] is a GraphDef whose names are resolved and whose edges agree with
//! the signatures in [`ops`]. For one [`Signature`] of feeds and fetches, [`plan`] prunes it,
//! inlines its functions, places it and cuts it into a [`Partition`] for each device.
//!
//! This crate does no I/O and no arithmetic, and does not know how a partition is run or sent.
//! It recurses only as deep as loops are nested.

mod attrs;
mod frames;
mod function;
mod graph;
mod interface;
mod names;
mod node;
pub mod ops;
mod partial_shape;
mod plan;

pub use attrs::{Attrs, FromAttr, TypeCode};
pub use frames::{Frame, Frames};
pub use graph::Graph;
pub use interface::{GraphInput, GraphOutput};
pub use names::split as split_name;
pub use node::{Node, NodeId, Output, Role};
pub use partial_shape::PartialShape;
pub use plan::{
    COSTLY_NANOS, DeviceFilters, Edge, Feed, Partition, Plan, Policy, Signature, Site, Target,
    eager, needed_feeds, plan, plan_call,
};
