//! Bounds on a message, checked before it is decoded.
//!
//! Two bytes on the wire can decode to a struct of hundreds, and prost aborts when allocation
//! fails, so limiting a message's length is not enough.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{Kind, MessageDescriptor};
use tensorlane_base::{Result, ensure};

use super::schema::damaged;

/// The deepest nesting of messages in a graph. A constant's dimensions are at depth 6.
pub const MAX_DEPTH: usize = 64;
/// The most messages, strings and lists in a graph. A typical node has about 15.
pub const MAX_PARTS: usize = 32_000_000;

pub fn check(bytes: &[u8], schema: &MessageDescriptor) -> Result<()> {
    visit(bytes, schema, schema, 0, &mut 0)
}

pub fn check_size(depth: usize, parts: usize) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, InvalidArgument, "messages are nested more than {MAX_DEPTH} deep");
    let fits = parts <= MAX_PARTS;
    ensure!(fits, InvalidArgument, "the graph has more than {MAX_PARTS} messages and strings");
    Ok(())
}

fn visit(
    mut bytes: &[u8],
    root: &MessageDescriptor,
    schema: &MessageDescriptor,
    depth: usize,
    parts: &mut usize,
) -> Result<()> {
    let undecodable = |why| damaged(root, why);
    check_size(depth, *parts)?;
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).map_err(undecodable)?;
        if wire_type != WireType::LengthDelimited {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default())
                .map_err(undecodable)?;
            continue;
        }
        let len = decode_varint(&mut bytes).map_err(undecodable)? as usize;
        let left = bytes.len();
        let part = bytes.split_off(..len).ok_or_else(|| {
            damaged(root, format_args!("a field takes {len} bytes, but only {left} are left"))
        })?;
        *parts += 1;
        match schema.get_field(number).map(|field| field.kind()) {
            Some(Kind::Message(inner)) => visit(part, root, &inner, depth + 1, parts)?,
            _ => check_size(depth, *parts)?,
        }
    }
    Ok(())
}
