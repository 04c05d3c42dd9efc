//! Custom ops, which the application registers at run time.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use tensorlane_base::{Result, catching, ensure};
use tensorlane_graph::ops::{self, Type};
use tensorlane_graph::{Attrs, Node};
use tensorlane_kernels::Kernel;
use tensorlane_tensor::{Allocator, DType, Tensor};

type Compute = dyn Fn(&[Tensor], &Attrs, &dyn Allocator) -> Result<Vec<Tensor>> + Send + Sync;

static ADDED: RwLock<BTreeMap<String, Arc<Compute>>> = RwLock::new(BTreeMap::new());

/// Registers an op in this process. `compute` maps its inputs and attributes to its outputs.
pub fn register_op(
    name: &str,
    inputs: &[Type],
    outputs: &[Type],
    compute: Arc<Compute>,
) -> Result<()> {
    let mut added = ADDED.write();
    // If this fails, `compute` drops after the lock is released, as it must: its destructor is the
    // application's code.
    ops::register(name, inputs, outputs)?;
    added.insert(name.into(), compute);
    Ok(())
}

struct Custom {
    compute: Arc<Compute>,
    attrs: Attrs,
    outputs: Vec<DType>,
}

pub fn kernel(node: &Node) -> Option<Result<Arc<dyn Kernel>>> {
    let compute = ADDED.read().get(&node.op)?.clone();
    let attrs = node.attrs.clone();
    let outputs: Result<_> = (0..node.output_count()).map(|slot| node.output_dtype(slot)).collect();
    Some(outputs.map(|outputs| Arc::new(Custom { compute, attrs, outputs }) as _))
}

impl Kernel for Custom {
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        let given = catching("it", || (self.compute)(inputs, &self.attrs, memory))?;
        ensure!(
            given.iter().map(Tensor::dtype).eq(self.outputs.iter().copied()),
            InvalidArgument,
            "it must give [{}], but gave {given:?}",
            Vec::from_iter(self.outputs.iter().map(|it| it.name())).join(", ")
        );
        outputs.extend(given);
        Ok(())
    }

    /// The application's code may block, so it runs on a blocking thread and not in the pool.
    fn cost(&self, _: &[Tensor]) -> u64 {
        u64::MAX
    }
}
