//! This rank as a member of a group: who the others are, and how a failure reaches them.

use std::sync::Arc;

use tensorlane_base::{Error, ErrorKind, Result, ensure, error, list_ranks};
use tensorlane_rendezvous_rdma::{Endpoint, StepId};
use tensorlane_tensor::{DType, Fields, Shape};

use crate::call::{Operation, Signature};
use crate::layout::{Layout, digest};

pub struct Member {
    pub endpoint: Endpoint,
    pub layout: Arc<Layout>,
    /// This rank's place in the group.
    pub me: usize,
    /// How errors name the group.
    pub title: String,
    pub channel: StepId,
    /// A hash of what its members must agree on besides their calls.
    pub terms: u32,
}

impl Member {
    #[inline(always)]
    pub fn sign(&self, operation: Operation, dtype: DType, len: usize) -> Signature {
        operation.sign(dtype, len, self.layout.hash, self.terms)
    }

    /// The same for an array of this shape. Members must also agree on what its records are.
    pub fn sign_array(
        &self,
        operation: Operation,
        (dtype, shape): (DType, &Shape),
        len: usize,
    ) -> Signature {
        let mut terms = self.terms;
        if dtype == DType::Record {
            let fields = shape.fields().map_or("", Fields::as_str);
            terms ^= digest(format!("{:?} {fields}", shape.last()).as_bytes()) as u32;
        }
        operation.sign(dtype, len, self.layout.hash, terms)
    }

    /// What every call checks first.
    #[inline(always)]
    pub fn check(&self, operation: Operation) -> Result<()> {
        let size = self.layout.size();
        let root = operation.root;
        ensure!(
            root < size,
            InvalidArgument,
            "its root must be below the group's size of {size}, but is {root}"
        );
        // With nobody to send to, nothing else would notice the poison, or that the world is closed.
        if size == 1 {
            self.endpoint.check_open()?;
            self.endpoint.check_step(self.channel)?;
        }
        Ok(())
    }

    /// Fails the group on every member, and gives the first cause. After any error, the members' calls
    /// are out of step.
    #[cold]
    pub fn poison(&self, error: Error) -> Error {
        if let Err(first) = self.endpoint.check_step(self.channel) {
            return first;
        }
        let rank = self.endpoint.rank();
        let error = self.name_the_late(self.endpoint.blame(error));
        let error =
            error.context(format_args!("{} failed on rank {rank}", self.title)).caused_by(rank);
        self.endpoint.abort_step(self.channel, error.clone(), &self.layout.ranks);
        // Another member's may have come meanwhile.
        self.endpoint.check_step(self.channel).err().unwrap_or(error)
    }

    fn name_the_late(&self, error: Error) -> Error {
        let is_timeout = error.kind() == ErrorKind::DeadlineExceeded && error.rank().is_none();
        let late = if is_timeout { self.endpoint.late_in(self.channel) } else { Vec::new() };
        if late.is_empty() {
            return error;
        }
        let behind = if self.layout.is_clique() { "" } else { ", or for ranks that they wait for" };
        let error = error!(DeadlineExceeded, "{error} waiting for {}{behind}", list_ranks(&late));
        late.into_iter().fold(error, Error::caused_by)
    }
}
