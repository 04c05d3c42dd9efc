//! The sink that streams to a TensorFlow debug server, an EventListener.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::uri::Authority;
use parking_lot::Mutex;
use tensorlane_base::{Context, Result, Wait, ensure, error};
use tensorlane_debugger::{DebugOp, Run, Sample, Sink, Stream, events};
use tensorlane_formats::proto::Event;
use tensorlane_master::Master;

use crate::client::BidiCall;
use crate::wire::decode;
use crate::wire::proto::EventReply;
use crate::wire::proto::event_reply::change::State;

const METHOD: &str = "/tensorflow.EventListener/SendEvents";
/// The most gated watches that a server may have switched on.
const MAX_GATES: usize = 1 << 20;

/// A sink for one debug server. Each step opens its own connection and stream.
pub struct Listener {
    address: Authority,
    /// The gRPC client that named this server. A remote client is unauthenticated, so it may name
    /// only its own host.
    client: Option<IpAddr>,
    timeout: Duration,
    /// The gated watches that the server has enabled, and whether each is a breakpoint. They
    /// persist across steps.
    gates: Mutex<HashMap<(String, usize, DebugOp), bool>>,
}

struct EventStream {
    listener: Arc<Listener>,
    call: BidiCall,
}

impl Listener {
    /// `address` is `host:port`.
    pub fn new(master: &Master, address: &str, client: Option<IpAddr>) -> Result<Self> {
        let parsed = address.parse().ok().filter(|it: &Authority| it.port().is_some());
        let wrong = || {
            error!(InvalidArgument, "a debug server's address is HOST:PORT, not '{address:.200}'")
        };
        let timeout = master.endpoint().settings().peer_timeout;
        Ok(Self { address: parsed.ok_or_else(wrong)?, client, timeout, gates: Mutex::default() })
    }

    fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let mut all = Vec::from_iter(self.address.as_str().to_socket_addrs()?);
        // A local client is either this user or able to connect wherever we can, so it is not
        // restricted.
        if let Some(client) = self.client.map(|it| it.to_canonical()).filter(|it| !it.is_loopback())
        {
            all.retain(|it| it.ip().to_canonical() == client);
            ensure!(
                !all.is_empty(),
                PermissionDenied,
                "a remote client's must be at its own address, {client}"
            );
        }
        Ok(all)
    }

    fn gate(&self, (node, slot, op): (&str, usize, DebugOp)) -> Option<bool> {
        self.gates.lock().get(&(node.into(), slot, op)).copied()
    }

    fn apply_reply(&self, reply: EventReply) -> Result<()> {
        let mut gates = self.gates.lock();
        for change in reply.debug_op_state_changes {
            let Some(op) = DebugOp::named(&change.debug_op) else { continue };
            let state = change.state();
            let key = (change.node_name, change.output_slot as usize, op);
            match state {
                State::Disabled => _ = gates.remove(&key),
                State::ReadOnly | State::ReadWrite => {
                    _ = gates.insert(key, state == State::ReadWrite)
                }
                State::Unspecified => {}
            }
            ensure!(
                gates.len() <= MAX_GATES,
                ResourceExhausted,
                "it has switched on over {MAX_GATES} watches"
            );
        }
        Ok(())
    }
}

impl Sink for Listener {
    fn title(&self) -> String {
        format!("the debug server at {}", self.address)
    }

    fn open(
        self: Arc<Self>,
        run: &Run,
        has_gates: bool,
        wait: Wait<'_>,
    ) -> Result<Box<dyn Stream>> {
        let connect = |all: Vec<_>| BidiCall::open(&all, &self.address, METHOD, self.timeout, wait);
        let call = self.resolve().and_then(connect).context(|| self.title())?;
        let mut open = EventStream { listener: self, call };
        let now = SystemTime::now();
        // The replies to these events say which gated watches are enabled.
        open.send(vec![events::of_run(run, now)], has_gates, wait)?;
        for (device, graph) in &run.graphs {
            open.send(events::graph_chunks(device, graph, now), has_gates, wait)?;
        }
        Ok(Box::new(open))
    }
}

impl EventStream {
    fn send(&mut self, events: Vec<Event>, is_answered: bool, wait: Wait<'_>) -> Result<()> {
        let Self { listener, call } = self;
        let mut send = || {
            events.iter().try_for_each(|event| call.send(event, wait))?;
            call.receive(is_answered, wait)?
                .into_iter()
                .try_for_each(|it| listener.apply_reply(decode(it)?))
        };
        send().context(|| listener.title())
    }
}

impl Stream for EventStream {
    fn wants(&mut self, watch: (&str, usize, DebugOp), wait: Wait<'_>) -> Result<bool> {
        self.send(Vec::new(), false, wait).map(|()| self.listener.gate(watch).is_some())
    }

    fn write(&mut self, sample: &Sample, wait: Wait<'_>) -> Result<()> {
        let is_breakpoint =
            self.listener.gate((&sample.node, sample.slot, sample.op)) == Some(true);
        self.send(events::sample_chunks(sample), is_breakpoint, wait)
    }

    fn finish(&mut self, wait: Wait<'_>) -> Result<()> {
        self.call.finish(wait).context(|| self.listener.title())?;
        self.send(Vec::new(), false, wait)
    }
}
