//! Converts a client's `RunOptions` to tracing options and debug watches.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Context, Result, bail, ensure, error};
use tensorlane_debugger::{Allowance, DebugOp, Selector, Sink, Watch};
use tensorlane_master::{Cache, Inspect, Master};

use crate::listener::Listener;
use crate::wire::proto::{DebugTensorWatch, RunOptions};

/// The limits for one step.
const MAX_SINKS: usize = 64;
const MAX_WATCHES: usize = 1 << 20;

pub struct Watches {
    master: Master,
    /// The debug servers, by address and client. They are cached because each remembers its enabled
    /// watches.
    listeners: Mutex<Cache<(String, IpAddr), Listener, 256>>,
}

impl Watches {
    pub fn new(master: Master) -> Self {
        Self { master, listeners: Mutex::default() }
    }

    /// Returns `None` if `options` ask for no trace and no watch.
    pub fn read(
        &self,
        options: &RunOptions,
        client: IpAddr,
        allowance: &Arc<Allowance>,
    ) -> Result<Option<Inspect>> {
        let mut inspect = Inspect { trace: options.trace_level != 0, ..Inspect::default() };
        let mut sinks = BTreeMap::new();
        if let Some(debug) = &options.debug_options {
            inspect.global_step = Some(debug.global_step);
            if debug.reset_disk_byte_usage {
                allowance.renew();
            }
            for (watch, url) in debug
                .debug_tensor_watch_opts
                .iter()
                .flat_map(|it| it.debug_urls.iter().map(move |url| (it, url)))
            {
                if !sinks.contains_key(url) {
                    sinks.insert(url, self.sink(url, client, allowance)?);
                }
                let fits = sinks.len() <= MAX_SINKS
                    && inspect.watches.len() + watch.debug_ops.len() <= MAX_WATCHES;
                ensure!(
                    fits,
                    ResourceExhausted,
                    "a step may have {MAX_SINKS} debug URLs and {MAX_WATCHES} watches"
                );
                for op in &watch.debug_ops {
                    let watch = read_watch(watch, op, sinks[url].clone());
                    inspect.watches.push(watch.context(|| format!("the debug op '{op:.200}'"))?);
                }
            }
        }
        Ok((inspect.trace || !inspect.watches.is_empty()).then_some(inspect))
    }

    fn sink(&self, url: &str, client: IpAddr, allowance: &Arc<Allowance>) -> Result<Arc<dyn Sink>> {
        match url.split_once("://") {
            Some(("file", path)) => Ok(self.master.dump_folder(Path::new(path), allowance.clone())),
            Some(("grpc", address)) => {
                let mut all = self.listeners.lock();
                let key = (address.to_owned(), client);
                let listener = all.get(&key).map_or_else(
                    || Listener::new(&self.master, address, Some(client)).map(Arc::new),
                    Ok,
                )?;
                all.insert(key, listener.clone());
                Ok(listener)
            }
            _ => bail!(
                InvalidArgument,
                "the debug URL '{url:.200}' starts with neither file:// nor grpc://"
            ),
        }
    }
}

/// `op` is a name, and perhaps attributes: `DebugIdentity(gated_grpc=true;...)`.
fn read_watch(asked: &DebugTensorWatch, op: &str, sink: Arc<dyn Sink>) -> Result<Watch> {
    let (name, attrs) = op.strip_suffix(')').and_then(|it| it.split_once('(')).unwrap_or((op, ""));
    let unknown =
        || error!(InvalidArgument, "it is not DebugIdentity, DebugNanCount or DebugNumericSummary");
    let node = Some(asked.node_name.clone()).filter(|it| it != "*");
    let selector = Selector::Exact(node, asked.output_slot.try_into().ok());
    let mut watch = Watch::new(selector, DebugOp::named(name).ok_or_else(unknown)?, sink);
    watch.is_strict = !asked.tolerate_debug_op_creation_failures;
    for attr in attrs.split(';').filter(|it| !it.trim().is_empty()) {
        let (name, value) = attr.split_once('=').unwrap_or((attr, ""));
        let flag = match name.trim() {
            "gated_grpc" => &mut watch.is_gated,
            "mute_if_healthy" if watch.op == DebugOp::NumericSummary => &mut watch.mutes_healthy,
            _ => bail!(Unimplemented, "its attribute '{name:.100}' is not supported"),
        };
        let value = value.trim().to_lowercase().parse();
        *flag = value.map_err(|_| error!(InvalidArgument, "{name} must be true or false"))?;
    }
    Ok(watch)
}
