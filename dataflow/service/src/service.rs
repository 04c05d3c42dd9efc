//! The ten methods of `MasterService`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use prost::bytes::Bytes;
use tensorlane_base::{Cancel, Context, Result, Wait, bail, ensure, error};
use tensorlane_formats::proto::{decode_shared, decode_tensor, encode_graph};
use tensorlane_graph::{DeviceFilters, Signature};
use tensorlane_master::{Master, Placement, Policy, Prepared, SessionOptions, StepResult};
use tensorlane_tensor::Tensor;

use crate::connection::Call;
use crate::sessions::*;
use crate::watches::Watches;
use crate::wire::proto::*;
use crate::wire::{Reply, decode};
use crate::{stats, status};

pub struct Service {
    pub sessions: Sessions,
    master: Master,
    policy: Policy,
    watches: Watches,
    ids: RecentIds,
    open: Quota,
    steps: Quota,
    callables: Quota,
    partial_runs: Quota,
}

/// A call's client address, deadline and cancellation token.
#[derive(Clone, Copy)]
struct Caller<'a> {
    address: IpAddr,
    timeout: Option<Duration>,
    cancel: &'a Cancel,
}

impl<'a> Caller<'a> {
    fn wait(self, timeout: Option<Duration>) -> Wait<'a> {
        // Time out slightly before the client does, so that it gets an error that names the cause.
        let in_time = self.timeout.map(|it| it - (it / 10).min(Duration::from_secs(1)));
        Wait::new(timeout.into_iter().chain(in_time).min(), Some(self.cancel))
    }

    fn wait_for_step(self, entry: &ClientSession, options: &RunOptions) -> Wait<'a> {
        self.wait(milliseconds(options.timeout_in_ms).or(entry.timeout))
    }
}

fn milliseconds(count: i64) -> Option<Duration> {
    (count > 0).then(|| Duration::from_millis(count as u64))
}

/// The response to a step, before its fetches.
fn step_reply(prepared: &Prepared, options: &RunOptions, step: &StepResult) -> Reply {
    let step_stats = step.inspection.trace.as_ref().map(stats::of);
    let graphs = options.output_partition_graphs.then(|| prepared.partition_graphs());
    let metadata = (step_stats.is_some() || graphs.is_some()).then(|| RunMetadata {
        step_stats,
        partition_graphs: graphs.iter().flatten().map(|it| encode_graph(it).into()).collect(),
    });
    Reply::of(&RunStepResponse { metadata, ..Default::default() })
}

impl Service {
    pub fn new(master: Master, place: Placement, idle_timeout: Duration) -> Self {
        Self {
            sessions: Sessions::new(idle_timeout),
            watches: Watches::new(master.clone()),
            master,
            policy: match place {
                Placement::Auto => Policy::Spread,
                _ => Policy::Client,
            },
            ids: RecentIds::default(),
            open: Quota::new(MAX_SESSIONS, "open sessions"),
            steps: Quota::new(MAX_STEPS, "running steps"),
            callables: Quota::new(MAX_CALLABLES, "callables"),
            partial_runs: Quota::new(MAX_PARTIAL_RUNS, "unfinished partial runs"),
        }
    }

    pub fn answer(&self, call: Call) -> Result<Vec<Bytes>> {
        let Call { client, method, message, timeout, ref cancel, .. } = call;
        let path = method.path();
        let caller = Caller { address: client, timeout, cancel };
        let reply = match path.strip_prefix("/tensorflow.MasterService/").unwrap_or_default() {
            "RunStep" => return self.run_step(decode(message)?, caller),
            "RunCallable" => self.run_callable(decode(message)?, caller)?,
            "CreateSession" => Reply::of(&self.create_session(decode(message)?, caller)?),
            "ExtendSession" => Reply::of(&self.extend_session(decode(message)?)?),
            "CloseSession" => Reply::of(&self.close_session(decode(message)?)?),
            "PartialRunSetup" => Reply::of(&self.partial_run_setup(decode(message)?, caller)?),
            "MakeCallable" => Reply::of(&self.make_callable(decode(message)?, caller)?),
            "ReleaseCallable" => Reply::of(&self.release_callable(decode(message)?)?),
            "ListDevices" => Reply::of(&self.list_devices(decode(message)?, caller)?),
            "Reset" => Reply::of(&self.reset(decode(message)?, caller)?),
            _ => bail!(
                Unimplemented,
                "{path} is not served: tensorlane has only the MasterService, which \
                 tf.compat.v1.Session uses"
            ),
        };
        reply.finish()
    }

    fn create_session(
        &self,
        request: CreateSessionRequest,
        caller: Caller<'_>,
    ) -> Result<CreateSessionResponse> {
        let config = request.config.unwrap_or_default();
        let permit = self.open.take()?;
        ensure!(
            config.cluster_def.is_empty(),
            Unimplemented,
            "a session cannot bring its own cluster_def; the server's --jobs names the tasks"
        );
        let options = SessionOptions {
            isolated: config.isolate_session_state,
            soft_placement: config.allow_soft_placement,
            log_placement: config.log_device_placement,
            policy: self.policy,
            filters: DeviceFilters::parse(&config.device_filters)?,
        };
        let session = self.master.session(decode_shared(request.graph_def)?, options)?;
        // If the client has given up, it will never get the handle and never close the session.
        caller.wait(None).check()?;
        let timeout = milliseconds(config.operation_timeout_in_ms);
        let entry = ClientSession::new(session, timeout, self.master.dump_allowance(), permit);
        Ok(CreateSessionResponse { session_handle: self.sessions.add(entry)?, graph_version: 0 })
    }

    fn extend_session(&self, request: ExtendSessionRequest) -> Result<ExtendSessionResponse> {
        let entry = self.sessions.get(&request.session_handle)?;
        let mut version = entry.version.lock();
        let theirs = request.current_graph_version;
        ensure!(*version == theirs, Aborted, "the graph is at version {version}, not {theirs}");
        entry.session.extend(decode_shared(request.graph_def)?)?;
        *version += 1;
        Ok(ExtendSessionResponse { new_graph_version: *version })
    }

    fn close_session(&self, request: CloseSessionRequest) -> Result<Empty> {
        self.sessions.close(&request.session_handle).map(|()| Empty {})
    }

    fn run_step(&self, request: RunStepRequest, caller: Caller<'_>) -> Result<Vec<Bytes>> {
        let errors_in_body = request.store_errors_in_response_body;
        match self.step(request, caller).and_then(Reply::finish) {
            Err(error) if errors_in_body => Reply::of(&RunStepResponse {
                metadata: None,
                status_code: error.kind() as i32,
                status_error_message: status::message(&error),
            })
            .finish(),
            outcome => outcome,
        }
    }

    fn step(&self, request: RunStepRequest, caller: Caller<'_>) -> Result<Reply> {
        let RunStepRequest { mut feed, mut fetch, mut target, partial_run_handle, .. } = request;
        let entry = self.sessions.get(&request.session_handle)?;
        let _permit = self.steps.take()?;
        self.ids.note(request.request_id)?;
        let options = request.options.unwrap_or_default();
        let inspect = self.watches.read(&options, caller.address, &entry.dumps)?;
        let wait = caller.wait_for_step(&entry, &options);

        // Tensors go by name, so requests that differ only in order can share a plan.
        feed.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        for names in [&mut fetch, &mut target] {
            names.sort_unstable();
            names.dedup();
        }
        let decode = |NamedTensorProto { name, tensor }| {
            let tensor = self.feed(tensor).context(|| format!("the feed for '{name}'"))?;
            Ok((name, tensor))
        };
        let feeds = feed.into_iter().map(decode).collect::<Result<Vec<_>>>()?;

        let mut reply;
        let tensors;
        if partial_run_handle.is_empty() {
            let (names, feeds): (_, Vec<_>) = feeds.into_iter().unzip();
            let is_spread = self.policy == Policy::Spread;
            let shapes = feeds.iter().filter(|_| is_spread).map(|it| it.shape().to_vec());
            let signature = Signature { feeds: names, fetches: fetch, targets: target };
            let prepared = entry.session.prepare(&signature, &shapes.collect::<Vec<_>>(), wait)?;
            let step = entry.session.run(&prepared, feeds, inspect.as_ref(), wait)?;
            reply = step_reply(&prepared, &options, &step);
            tensors = step.fetches;
            fetch = signature.fetches;
        } else {
            ensure!(inspect.is_none(), Unimplemented, "a partial run cannot be traced or watched");
            tensors = continue_partial_run(&entry, partial_run_handle, feeds, &fetch, wait)?;
            reply = Reply::of(&Empty {});
        }
        fetch.iter().zip(&tensors).for_each(|(name, tensor)| reply.fetch(Some(name), tensor));
        Ok(reply)
    }

    fn feed(&self, encoded: Bytes) -> Result<Tensor> {
        decode_tensor(encoded, self.master.endpoint())
    }

    fn partial_run_setup(
        &self,
        request: PartialRunSetupRequest,
        caller: Caller<'_>,
    ) -> Result<PartialRunSetupResponse> {
        let PartialRunSetupRequest { session_handle, feed, fetch, target, request_id } = request;
        let entry = self.sessions.get(&session_handle)?;
        let permit = self.partial_runs.take()?;
        self.ids.note(request_id)?;
        let signature = Signature { feeds: feed, fetches: fetch, targets: target };
        let run = entry.session.start_partial(&signature, caller.wait(entry.timeout))?;
        let partial_run_handle = entry.new_handle().to_string();
        entry.partial_runs.lock().insert(partial_run_handle.clone(), (run, permit));
        Ok(PartialRunSetupResponse { partial_run_handle })
    }

    fn make_callable(
        &self,
        request: MakeCallableRequest,
        caller: Caller<'_>,
    ) -> Result<MakeCallableResponse> {
        let entry = self.sessions.get(&request.session_handle)?;
        let _permit = self.callables.take()?;
        self.ids.note(request.request_id)?;
        let CallableOptions { feed, fetch, target, run_options, tensor_connection } =
            request.options.unwrap_or_default();
        ensure!(tensor_connection.is_empty(), Unimplemented, "tensor_connection is not supported");
        let options = run_options.unwrap_or_default();
        let inspect = self.watches.read(&options, caller.address, &entry.dumps)?;
        let signature = Signature { feeds: feed, fetches: fetch, targets: target };
        let prepared = entry.session.prepare(&signature, &[], caller.wait(entry.timeout))?;
        let handle = entry.new_handle();
        entry
            .callables
            .lock()
            .insert(handle, Arc::new(Callable { prepared, options, inspect, _permit }));
        Ok(MakeCallableResponse { handle })
    }

    fn run_callable(&self, request: RunCallableRequest, caller: Caller<'_>) -> Result<Reply> {
        let RunCallableRequest { session_handle, handle, feed, request_id } = request;
        let entry = self.sessions.get(&session_handle)?;
        let _permit = self.steps.take()?;
        self.ids.note(request_id)?;
        let callable = entry.callables.lock().get(&handle).cloned();
        let Callable { prepared, options, inspect, .. } = &*callable
            .ok_or_else(|| error!(InvalidArgument, "the session has no callable {handle}"))?;
        let wait = caller.wait_for_step(&entry, options);
        let decode = |(index, tensor)| self.feed(tensor).context(|| format!("feed {index}"));
        let feeds = feed.into_iter().enumerate().map(decode).collect::<Result<_>>()?;
        let step = entry.session.run(prepared, feeds, inspect.as_ref(), wait)?;
        let mut reply = step_reply(prepared, options, &step);
        step.fetches.iter().for_each(|tensor| reply.fetch(None, tensor));
        Ok(reply)
    }

    fn release_callable(&self, request: ReleaseCallableRequest) -> Result<Empty> {
        let entry = self.sessions.get(&request.session_handle)?;
        // Drop it after the lock is released, because the drop sends messages to the workers.
        let _released = entry.callables.lock().remove(&request.handle);
        Ok(Empty {})
    }

    fn list_devices(
        &self,
        request: ListDevicesRequest,
        caller: Caller<'_>,
    ) -> Result<ListDevicesResponse> {
        let filters = match &*request.session_handle {
            "" => DeviceFilters::default(),
            handle => self.sessions.get(handle)?.session.filters().clone(),
        };
        // Every rank has the same setting.
        let memory_limit = self.master.endpoint().memory_usage().limit as i64;
        let mut response = ListDevicesResponse::default();
        for (name, device) in self.master.devices(&filters, caller.wait(None))? {
            let ListDevicesResponse { local_device, remote_device } = &mut response;
            if device.rank == 0 { local_device } else { remote_device }.push(DeviceAttributes {
                name: name.to_string(),
                device_type: name.kind.unwrap_or_default(),
                memory_limit,
                locality: Some(DeviceLocality { numa_node: device.locality.numa as i32 }),
                incarnation: device.incarnation,
                physical_device_desc: format!("rank {} on {}", device.rank, device.locality.host),
            });
        }
        Ok(response)
    }

    fn reset(&self, request: ResetRequest, caller: Caller<'_>) -> Result<Empty> {
        let filters = DeviceFilters::parse(&request.device_filters)?;
        self.sessions.close_all();
        self.master.reset_tasks(&request.container, &filters, caller.wait(None)).map(|()| Empty {})
    }
}

fn continue_partial_run(
    entry: &ClientSession,
    handle: String,
    feeds: Vec<(String, Tensor)>,
    fetches: &[String],
    wait: Wait<'_>,
) -> Result<Vec<Tensor>> {
    let Some((mut run, permit)) = entry.partial_runs.lock().remove(&handle) else {
        bail!(
            InvalidArgument,
            "partial run '{handle:.64}' has finished, is in use by another call, or was never set up"
        );
    };
    let outcome = run.run(feeds, fetches, wait);
    if !run.is_finished() {
        entry.partial_runs.lock().insert(handle, (run, permit));
    }
    outcome
}
