//! `Server` and `Session`: running TensorFlow graphs.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMapping};
use tensorlane::binding::Sharing;
use tensorlane::{Graph, Placement, ServerOptions, SessionOptions};
use tensorlane_base::Result;

use crate::arguments::{Timeout, items};
use crate::array::Array;
use crate::errors::invalid;
use crate::tensor::Output;
use crate::waiting::wait;
use crate::world::World;

/// Runs this rank's share of graphs, in the background. Every rank starts one; then rank 0 opens
/// sessions while the others `join`.
#[pyclass(frozen, module = "tensorlane")]
pub struct Server {
    server: tensorlane::Server,
    world: tensorlane::World,
}

#[pymethods]
impl Server {
    #[new]
    #[pyo3(signature = (world, *, jobs=None))]
    fn new(world: &Bound<'_, World>, jobs: Option<String>) -> PyResult<Self> {
        let World(library) = world.get();
        let mut options = ServerOptions::default();
        options.jobs = jobs;
        let server = wait(world.py(), None, |_| tensorlane::Server::start(library, &options))?;
        Ok(Self { server, world: library.clone() })
    }

    /// On rank 0, opens a session of the GraphDef in this file, or in these bytes.
    ///
    /// Nodes that name no device go beside their inputs. With `place="auto"` they are spread over the workers.
    #[pyo3(signature = (graph, *, soft_placement=false, place="follow"))]
    fn session(
        &self,
        graph: &Bound<'_, PyAny>,
        soft_placement: bool,
        place: &str,
    ) -> PyResult<Session> {
        let source = match graph.cast::<PyBytes>() {
            Ok(bytes) => Ok(bytes.as_bytes()),
            Err(_) => Err(graph.extract::<PathBuf>()?),
        };
        let mut options = SessionOptions::default();
        options.soft_placement = soft_placement;
        options.place = match place {
            "follow" => Placement::Follow,
            "auto" => Placement::Auto,
            _ => return Err(invalid!("place must be follow or auto, not {place:?}")),
        };
        let session = wait(graph.py(), None, |_| {
            self.server.session(source.map_or_else(Graph::load, Graph::decode)?, &options)
        })?;
        Ok(Session { session, world: self.world.clone() })
    }

    /// On rank 0, closes every session and stops the servers of all ranks.
    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, None, |_| self.server.stop())
    }

    /// Waits until rank 0 has stopped the server.
    #[pyo3(signature = (*, timeout=None))]
    fn join(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        wait(py, timeout, |options| self.server.join_within(options.start()))
    }
}

/// A graph that is open on every worker.
#[pyclass(frozen, module = "tensorlane")]
pub struct Session {
    session: tensorlane::Session,
    world: tensorlane::World,
}

enum Feed<'a> {
    Array(Array),
    String(&'a [u8]),
}

#[pymethods]
impl Session {
    /// Runs one step, and gives the `fetches` in order. `targets` are nodes to run for their effect.
    #[pyo3(signature = (fetches, feeds=None, *, targets=Vec::new(), timeout=None))]
    fn run(
        &self,
        py: Python<'_>,
        fetches: Vec<String>,
        feeds: Option<&Bound<'_, PyMapping>>,
        targets: Vec<String>,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let given = feeds.map(items).transpose()?.unwrap_or_default();
        let mut feeds = Vec::new();
        for (name, value) in &given {
            let feed = value.cast::<PyBytes>().map(|it| Feed::String(it.as_bytes()));
            feeds.push((name.as_str(), feed.or_else(|_| Array::of(value).map(Feed::Array))?));
        }
        let outputs = wait(py, timeout, |options| {
            self.world.endpoint().check_origin()?;
            let session = options
                .cancel
                .as_ref()
                .map_or_else(|| self.session.clone(), |it| self.session.with_cancel(it));
            let session = options.timeout.map(|it| session.with_timeout(it)).unwrap_or(session);
            let world = self.world.with_wait_options(options);
            let tensor = |(_, feed): &(_, Feed<'_>)| match feed {
                Feed::Array(array) => world.tensor_of(&array.elements, Sharing::Copy),
                Feed::String(bytes) => tensorlane::Tensor::from_strings([], &[bytes]),
            };
            let tensors = feeds.iter().map(tensor).collect::<Result<Vec<_>>>()?;
            let named = Vec::from_iter(feeds.iter().map(|it| it.0).zip(&tensors));
            let fetches = Vec::from_iter(fetches.iter().map(String::as_str));
            let targets = Vec::from_iter(targets.iter().map(String::as_str));
            let results = session.run(&named, &fetches, &targets)?;
            results.into_iter().map(Output::of).collect::<Result<Vec<_>>>()
        })?;
        outputs.into_iter().map(|it| it.into_object(py)).collect()
    }

    /// Cancels its steps, and frees what is its own. It raises if one of its workers cannot be told.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, None, |_| self.session.clone().close())
    }
}
