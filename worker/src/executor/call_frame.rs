//! A program's inputs and outputs: a step's feeds and fetches, or a function's arguments and
//! results.

use std::mem::{replace, take};

use tensorlane_base::{Rank, Result, bail, error};
use tensorlane_tensor::Tensor;

use crate::iterations::TaggedNode;
use crate::program::Program;
use crate::value::Value;

pub enum Feed {
    Absent,
    Given(Value),
    /// To be received from the given rank.
    From(Rank),
    AwaitedBy(TaggedNode),
    Used,
}

pub struct CallFrame {
    feeds: Vec<Feed>,
    fetches: Vec<Option<Value>>,
    /// Whether the master waits for fetches one at a time, as in a partial run.
    is_partial: bool,
}

impl CallFrame {
    pub fn new(program: &Program, mut feeds: Vec<Feed>) -> Self {
        feeds.resize_with(program.feeds, || Feed::Absent);
        Self { feeds, fetches: vec![None; program.fetches], is_partial: false }
    }

    /// Takes a feed. If it is absent, `tagged` is recorded as the node to complete when it arrives.
    pub fn take_feed(&mut self, index: usize, tagged: TaggedNode) -> Result<Feed> {
        let feed =
            self.feeds.get_mut(index).ok_or_else(|| error!(Internal, "there is no such feed"))?;
        let next = if let Feed::Absent = feed { Feed::AwaitedBy(tagged) } else { Feed::Used };
        Ok(replace(feed, next))
    }

    /// Stores a feed that was absent at the start. If its `_Arg` node is already waiting, returns
    /// that node and the tensor instead.
    pub fn put_feed(
        &mut self,
        index: usize,
        tensor: Tensor,
    ) -> Result<Option<(TaggedNode, Tensor)>> {
        match self.feeds.get_mut(index) {
            Some(feed @ Feed::Absent) => {
                *feed = Feed::Given(tensor.into());
                Ok(None)
            }
            Some(&mut Feed::AwaitedBy(tagged)) => {
                self.feeds[index] = Feed::Used;
                Ok(Some((tagged, tensor)))
            }
            _ => bail!(InvalidArgument, "feed {index} was given twice"),
        }
    }

    /// Stores a fetch. Returns whether the master may be waiting for it.
    pub fn put_fetch(&mut self, index: usize, value: Value) -> Result<bool> {
        let fetch = self
            .fetches
            .get_mut(index)
            .ok_or_else(|| error!(Internal, "there is no such fetch"))?;
        *fetch = Some(value);
        Ok(self.is_partial)
    }

    /// Takes a fetch, if it has been computed.
    pub fn take_fetch(&mut self, index: usize) -> Option<Value> {
        self.is_partial = true;
        self.fetches.get_mut(index)?.take()
    }

    /// Takes all fetches. One that was not computed is dead.
    pub fn take_results(&mut self) -> Vec<Value> {
        take(&mut self.fetches).into_iter().map(Option::unwrap_or_default).collect()
    }
}
