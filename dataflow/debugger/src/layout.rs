//! The paths of dumps within their folder, which TensorFlow's tools parse.

use std::path::Path;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::Sample;
use crate::events::micros;

/// The prefix of metadata files and device folders.
const METADATA_PREFIX: &str = "_tfdbg_";
const DEVICE_PREFIX: &str = "_tfdbg_device_";
const UNSAFE: &AsciiSet = &CONTROLS.add(b'%').add(b'/');

/// Escapes text as one path component that cannot be `.`, `..` or a metadata file. Names that
/// TensorFlow allows are unchanged, except for empty and dot components.
fn escape(text: &str) -> String {
    let plain = utf8_percent_encode(text, UNSAFE).to_string();
    match text {
        "" => "%".into(),
        "." | ".." => plain.replace('.', "%2E"),
        _ if text.starts_with(METADATA_PREFIX) => plain.replacen('_', "%5F", 1),
        _ => plain,
    }
}

fn unescape(name: &str) -> String {
    if name == "%" { String::new() } else { percent_decode_str(name).decode_utf8_lossy().into() }
}

fn device_folder(device: &str) -> String {
    format!("{DEVICE_PREFIX}{}", escape(&device.replace('/', ",").replace(':', "_")))
}

pub fn of_run(index: u64, micros: u64) -> Vec<String> {
    vec![format!("{METADATA_PREFIX}core_metadata_sessionrun{index:014}_{micros}")]
}

pub fn of_graph(device: &str, hash: u64, micros: u64) -> Vec<String> {
    vec![device_folder(device), format!("{METADATA_PREFIX}graph_hash{hash}_{micros}")]
}

pub fn of_sample(Sample { node, slot, op, device, time, .. }: &Sample) -> Vec<String> {
    let name = format!("{node}_{slot}_{op}_{}", micros(*time));
    [device_folder(device)].into_iter().chain(name.split('/').map(escape)).collect()
}

/// The fields encoded in a sample's path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    /// When it was taken, in microseconds since 1970.
    pub micros: u64,
    /// The device's name.
    pub device: String,
    /// The node's name.
    pub node: String,
    /// Which of its outputs.
    pub slot: usize,
    /// The name of the debug op.
    pub op: String,
}

/// `None` unless `path` is that of a sample, below a device's folder.
pub fn parse(path: &Path) -> Option<Label> {
    let names = path.iter().map(|it| it.to_str()).collect::<Option<Vec<_>>>()?;
    let device_at = names.iter().rposition(|it| it.starts_with(DEVICE_PREFIX))?;
    let device = unescape(&names[device_at][DEVICE_PREFIX.len()..]);
    let names = &names[device_at + 1..];
    if names.last()?.starts_with(METADATA_PREFIX) {
        return None;
    }
    let name = Vec::from_iter(names.iter().map(|it| unescape(it))).join("/");
    let [time, op, slot, node] = Vec::from_iter(name.rsplitn(4, '_'))[..] else { return None };
    // A job's name may have underscores of its own.
    let field = |it: &str| it.replacen('_', ":", if it.starts_with("device_") { 2 } else { 1 });
    Some(Label {
        // TensorFlow appends "-1" to a timestamp that is already in use.
        micros: time.split('-').next()?.parse().ok()?,
        device: Vec::from_iter(device.split(',').map(field)).join("/"),
        node: node.into(),
        slot: slot.parse().ok()?,
        op: op.into(),
    })
}
