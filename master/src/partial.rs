//! TensorFlow's partial run: one step whose feeds and fetches are spread over several calls.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tensorlane_base::{Result, Wait, bail, ensure, error};
use tensorlane_graph::{Signature, needed_feeds, split_name};
use tensorlane_tensor::Tensor;

use crate::prepared::{Prepared, Started};
use crate::session_graph::SessionGraph;

/// A partial run in progress. Dropping it before it finishes cancels its step. The nodes on the
/// master's rank run only during calls to [`run`](Self::run).
pub struct PartialRun {
    /// `None` once it has finished or failed.
    step: Option<Started>,
    prepared: Arc<Prepared>,
    graph: Arc<Mutex<SessionGraph>>,
    signature: Signature,
    /// Which feeds have been given, and which fetches taken.
    given: Vec<bool>,
    taken: Vec<bool>,
}

/// Finds each of `wanted` among `names`, and marks it as used.
fn claim<'a>(
    wanted: impl Iterator<Item = &'a String>,
    names: &[String],
    used: &mut [bool],
    verb: &str,
) -> Result<Vec<usize>> {
    let mut places = HashMap::<_, Vec<_>>::default();
    names
        .iter()
        .enumerate()
        .for_each(|(at, name)| places.entry(split_name(name)).or_default().push(at));
    let one = |name: &String| {
        let unknown =
            || error!(InvalidArgument, "'{name}' was not set up to be {verb} in this partial run");
        let places = places.get(&split_name(name)).ok_or_else(unknown)?;
        ensure!(!used[places[0]], InvalidArgument, "'{name}' has already been {verb}");
        places.iter().for_each(|&at| used[at] = true);
        Ok(places[0])
    };
    wanted.map(one).collect()
}

impl PartialRun {
    pub(crate) fn new(
        graph: Arc<Mutex<SessionGraph>>,
        prepared: Arc<Prepared>,
        signature: &Signature,
    ) -> Result<Self> {
        Ok(Self {
            step: Some(prepared.start(prepared.open()?, Vec::new(), &[])?),
            prepared,
            graph,
            signature: signature.clone(),
            given: vec![false; signature.feeds.len()],
            taken: vec![false; signature.fetches.len()],
        })
    }

    /// Supplies some feeds and waits for some fetches. The call that uses the last of both waits
    /// for the whole step. A call with invalid arguments leaves the run unchanged.
    pub fn run(
        &mut self,
        feeds: Vec<(String, Tensor)>,
        fetches: &[String],
        wait: Wait<'_>,
    ) -> Result<Vec<Tensor>> {
        ensure!(self.step.is_some(), InvalidArgument, "the partial run is over");
        let mut given = self.given.clone();
        let mut taken = self.taken.clone();
        let env = &self.prepared.lifetime.env;
        let fed = claim(feeds.iter().map(|it| &it.0), &self.signature.feeds, &mut given, "fed")?;
        let wanted = claim(fetches.iter(), &self.signature.fetches, &mut taken, "fetched")?;
        let now = Signature {
            feeds: self.signature.feeds.clone(),
            fetches: fetches.into(),
            targets: Vec::new(),
        };
        if let Some(feed) =
            needed_feeds(&self.graph.lock().graph, &now)?.into_iter().find(|&it| !given[it])
        {
            bail!(
                InvalidArgument,
                "the fetches need '{}', which has not been fed yet",
                now.feeds[feed]
            );
        }
        let accept = |(&index, (_, tensor)): (&usize, _)| {
            Ok((index, self.prepared.feeds()[index].accept(tensor, env.endpoint())?))
        };
        let feeds = fed.iter().zip(feeds).map(accept).collect::<Result<Vec<_>>>()?;

        self.given = given;
        self.taken = taken;
        let step = self.step.take().ok_or_else(|| error!(Internal, "the step is gone"))?;
        feeds.into_iter().for_each(|(index, tensor)| step.running.feed(index, tensor));
        let results = wanted
            .into_iter()
            .map(|index| self.prepared.fetch(&step, index, wait))
            .collect::<Result<_>>();
        let results = results.map_err(|error| env.explain(error))?;
        if self.given.iter().chain(&self.taken).all(|&done| done) {
            self.prepared.finish(&step, wait).map_err(|error| env.explain(error))?;
        } else {
            self.step = Some(step);
        }
        Ok(results)
    }

    /// Whether the step has completed or failed.
    pub fn is_finished(&self) -> bool {
        self.step.is_none()
    }
}
