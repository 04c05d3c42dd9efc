//! The messages' descriptors, for code that walks a message by reflection.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MessageDescriptor};
use tensorlane_base::{Error, error};

static SCHEMAS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let schema = include_bytes!(concat!(env!("OUT_DIR"), "/schema.bin"));
    DescriptorPool::decode(schema.as_slice()).expect("build.rs wrote a valid schema")
});

pub fn schema(name: &str) -> MessageDescriptor {
    SCHEMAS.get_message_by_name(&format!("tensorflow.{name}")).expect("proto/ defines it")
}

pub fn damaged(schema: &MessageDescriptor, why: impl std::fmt::Display) -> Error {
    let name = schema.name();
    let article = if schema.name().starts_with('E') { "an" } else { "a" };
    error!(InvalidArgument, "not {article} {name}, or one that is cut short or damaged ({why})")
}
