//! The arguments of `World.publish`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::PyMapping;
use tensorlane::binding::{SetEntry, SetMember, Sharing};
use tensorlane::{Result, Shard, World};

use crate::array::Array;
use crate::cuda::AnyArray;
use crate::published::state_dicts;

/// An `Entry` of `tensorlane._state_dicts`.
type Given<'py> = (String, Bound<'py, PyAny>, Option<(Vec<usize>, Vec<usize>)>, String);

struct Named {
    name: String,
    /// Its index among the arrays.
    array: usize,
    shard: Option<Shard>,
    encoding: String,
}

pub struct Publishable {
    /// Each is here once, however many names it has.
    arrays: Vec<AnyArray>,
    entries: Vec<Named>,
}

impl Publishable {
    pub fn of(world: &World, state: &Bound<'_, PyMapping>) -> PyResult<Self> {
        let py = state.py();
        let given: Vec<Given<'_>> =
            state_dicts(py)?.call_method1("entries", (state,))?.extract()?;
        let mut arrays = Vec::new();
        let mut entries = Vec::new();
        let mut indexes = HashMap::new();
        for (name, object, shard, encoding) in &given {
            if let Entry::Vacant(index) = indexes.entry(object.as_ptr()) {
                index.insert(arrays.len());
                let array = AnyArray::of(world, object, Array::source);
                arrays.push(array.inspect_err(|it| _ = it.add_note(py, format!("in {name:?}")))?);
            }
            entries.push(Named {
                name: name.clone(),
                array: indexes[&object.as_ptr()],
                shard: shard.clone().map(|(offset, whole)| Shard::new(offset, whole)),
                encoding: encoding.clone(),
            });
        }
        Ok(Self { arrays, entries })
    }

    pub fn publish(
        &self,
        world: &World,
        name: &str,
        version: u64,
        keep: usize,
        sharing: Sharing,
    ) -> Result<()> {
        let mut tensors = Vec::new();
        for array in &self.arrays {
            if let AnyArray::Host(array) = array {
                tensors.push(world.tensor_of(&array.elements, sharing)?);
            }
        }
        let mut tensors = tensors.iter().map(|it| SetMember::Host(it.into()));
        let members = Vec::from_iter(self.arrays.iter().filter_map(|array| match array {
            AnyArray::Host(_) => tensors.next(),
            AnyArray::Gpu(array) => Some(SetMember::Gpu(array)),
        }));
        let entries = self.entries.iter().map(|it| SetEntry {
            name: &it.name,
            member: members[it.array],
            shard: it.shard.clone(),
            encoding: &it.encoding,
        });
        let wait = world.wait_options().start();
        world.endpoint().publish_set(name, version, keep, &Vec::from_iter(entries), wait)
    }
}
