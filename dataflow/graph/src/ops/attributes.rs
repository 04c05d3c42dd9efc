//! The names of each op's attributes, against which calls and nodes are checked.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tensorlane_base::{Result, bail, list_first};

use crate::Attrs;

/// A line for each op, with its attributes. `scripts/tensorflow/record_attributes.py` writes it.
const TABLE: &str = include_str!("attributes.txt");

static BY_OP: LazyLock<BTreeMap<&str, Vec<&str>>> = LazyLock::new(|| {
    let entry = |line: &'static str| {
        let mut words = line.split(' ');
        Some((words.next()?, words.collect()))
    };
    TABLE.lines().filter_map(entry).collect()
});

/// The attributes that TensorFlow defines for `op`, or `None` for an op that the program
/// registered.
pub(crate) fn attributes_of(op: &str) -> Option<&'static [&'static str]> {
    BY_OP.get(op).map(Vec::as_slice)
}

/// Fails if one of `given` is not `known`. As in TensorFlow, names that start with `_` are allowed.
pub(crate) fn check_attributes<'a>(
    mut given: impl Iterator<Item = &'a str>,
    known: &[&str],
) -> Result<()> {
    let Some(name) = given.find(|name| !name.starts_with('_') && !known.contains(name)) else {
        return Ok(());
    };
    let all = match known {
        [] => "it takes none".into(),
        _ => format!("it takes {}", list_first(known, 32)),
    };
    match likeliest_attribute(name, known.iter().copied()) {
        Some(meant) => {
            bail!(
                InvalidArgument,
                "it has no attribute '{name:.200}'; did you mean '{meant}'? ({all})"
            )
        }
        None => bail!(InvalidArgument, "it has no attribute '{name:.200}'; {all}"),
    }
}

/// Fails if an attribute is unknown and resembles a `known` one that is missing. Other unknown
/// attributes are allowed, since they may come from a newer TensorFlow.
pub fn check_spelling<'a>(
    attrs: &Attrs,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Result<()> {
    let is_unknown = |name: &&str| !name.starts_with('_') && known.clone().all(|it| it != *name);
    for name in attrs.names().filter(is_unknown) {
        let missing = known.clone().filter(|it| !attrs.has(it));
        if let Some(meant) = likeliest_attribute(name, missing) {
            bail!(InvalidArgument, "it has no attribute '{name}'; did you mean '{meant}'?");
        }
    }
    Ok(())
}

/// The entry of `names` that `typed` most likely misspells.
fn likeliest_attribute<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    // Edit distance is quadratic in the lengths.
    const LONGEST: usize = 200;
    let typed = Some(typed.to_lowercase()).filter(|it| it.len() <= LONGEST)?;
    let rate = |name: &'a str| {
        let edits = strsim::osa_distance(&name.to_lowercase(), &typed);
        // The tolerance scales with length, since any two one-letter names are one edit apart.
        (3 * edits <= name.len().max(typed.len())).then_some((edits, name))
    };
    names.filter(|name| name.len() <= LONGEST).filter_map(rate).min().map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_op_has_its_attributes_listed() {
        assert!(BY_OP.keys().copied().eq(crate::ops::supported()), "run record_attributes.py");
    }
}
