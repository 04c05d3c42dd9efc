//! Where a session's nodes find the state that outlives a step.

use std::any::{Any, TypeId};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::{Attrs, Node};
use tensorlane_kernels::Kernel;

use crate::protocol::SessionInfo;

const MAX_RESOURCES: usize = 1 << 20;

type Name = (String, TypeId, String);
type RandomKernel = (Attrs, Arc<dyn Kernel>);

/// Variables and queues, by container, kind and name.
#[derive(Default)]
pub struct Containers(Mutex<HashMap<Name, Arc<dyn Any + Send + Sync>>>);

impl Containers {
    fn get<T: Any + Send + Sync>(
        &self,
        container: &str,
        name: &str,
        new: impl FnOnce() -> T,
    ) -> Result<Arc<T>> {
        let mut all = self.0.lock();
        let key = (container.into(), TypeId::of::<T>(), name.into());
        let has_room = all.len() < MAX_RESOURCES || all.contains_key(&key);
        ensure!(
            has_room,
            ResourceExhausted,
            "a worker has {MAX_RESOURCES} variables and queues; reset some containers"
        );
        let found = all.entry(key).or_insert_with(|| Arc::new(new())).clone();
        found.downcast().map_err(|_| error!(Internal, "'{name}' is of another kind"))
    }

    pub fn clear(&self, containers: &[String]) {
        self.0.lock().retain(|(container, ..), _| !containers.contains(container));
    }
}

/// One session's state on one worker.
pub struct Scope {
    pub session_info: SessionInfo,
    /// Shared with other sessions, unless this one is isolated.
    containers: Arc<Containers>,
    own: Containers,
    /// The random kernels, by node. All plans share them, so each continues its random sequence.
    kernels: Mutex<HashMap<String, RandomKernel>>,
}

impl Scope {
    pub fn new(session_info: SessionInfo, containers: Arc<Containers>) -> Self {
        Self { session_info, containers, own: Containers::default(), kernels: Mutex::default() }
    }

    /// Looks up or creates the resource that `node` names. Without a `shared_name` it takes the
    /// node's name, and is private to the session unless `outlives` is set.
    pub fn state<T: Any + Send + Sync>(
        &self,
        node: &Node,
        outlives: bool,
        new: impl FnOnce(&str) -> T,
    ) -> Result<Arc<T>> {
        let given =
            |attr| Result::<_>::Ok(node.attrs.find::<&str>(attr)?.filter(|it| !it.is_empty()));
        let container = given("container")?.unwrap_or(&self.session_info.job);
        let name = given("shared_name")?;
        let all = if outlives || name.is_some() { &self.containers } else { &self.own };
        let name = name.unwrap_or(&node.name);
        all.get(container, name, || new(name))
    }

    pub fn kernel(
        &self,
        node: &Node,
        build: impl FnOnce() -> Result<Box<dyn Kernel>>,
    ) -> Result<Arc<dyn Kernel>> {
        if !node.op.starts_with("Random") && !matches!(&*node.op, "Multinomial" | "TruncatedNormal")
        {
            return build().map(Into::into);
        }
        let mut all = self.kernels.lock();
        let key = node.to_string();
        if let Some((_, known)) = all.get(&key).filter(|(attrs, _)| *attrs == node.attrs) {
            return Ok(known.clone());
        }
        let kernel: Arc<_> = build()?.into();
        all.insert(key, (node.attrs.clone(), Arc::clone(&kernel)));
        Ok(kernel)
    }
}
