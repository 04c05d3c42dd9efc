//! Passes reports to rank 0, and its decisions to the other ranks. It uses the store, which works
//! without a transport and so does not disturb or depend on what is being tested.

use std::cell::Cell;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorlane::World;
use tensorlane_base::{Error, Rank, Report, Result, error};

/// The size limit of one value in the store.
const CHUNK: usize = 64 << 10;

/// Every rank must make the same calls on it, in the same order.
pub struct Exchange<'a> {
    world: &'a World,
    /// The other ranks are busy with something else, and make no calls.
    is_alone: bool,
    calls: Cell<u64>,
}

impl<'a> Exchange<'a> {
    /// A world may have only one.
    pub fn new(world: &'a World) -> Self {
        Self { world, is_alone: false, calls: Cell::new(0) }
    }

    /// One in which only rank 0 takes part.
    pub fn alone(world: &'a World) -> Self {
        Self { is_alone: true, ..Self::new(world) }
    }

    pub fn world(&self) -> &'a World {
        self.world
    }

    pub fn is_root(&self) -> bool {
        self.world.rank() == 0
    }

    pub fn is_alone(&self) -> bool {
        self.is_alone
    }

    /// Every rank's value, on rank 0. The other ranks get an empty list.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.is_alone {
            return Ok(vec![value]);
        }
        let key = self.next_key();
        self.store(key, &value)?;
        self.world.barrier()?;
        let ranks = if self.is_root() { self.world.size() } else { 0 };
        (0..ranks).map(|rank| self.load(rank, key)).collect()
    }

    /// Runs `decide` on rank 0, and gives every rank its result.
    pub fn decide<T: Serialize + DeserializeOwned>(
        &self,
        decide: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.is_alone {
            return decide();
        }
        let key = self.next_key();
        if self.is_root() {
            let decision = decide()?;
            self.store(key, &decision)?;
            return self.world.barrier().map(|()| decision);
        }
        self.world.barrier()?;
        self.load(0, key)
    }

    /// Gives every rank the first failure of any, if there is one. An error that blames another
    /// rank is taken only if there is no other.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<Result<T>> {
        let failures = self.gather(outcome.as_ref().err().map(Report::from))?;
        let first = self.decide(|| {
            let errors = failures.into_iter().flatten().map(Error::from);
            Ok(errors.min_by_key(|it| it.rank().is_some()).as_ref().map(Report::from))
        })?;
        Ok(first.map_or(outcome, |report| Err(report.into())))
    }

    /// Two keys are enough. Each call reads after its barrier, and no rank can write for the call
    /// after next until the readers have come to the next barrier.
    fn next_key(&self) -> u64 {
        self.calls.replace(self.calls.get() + 1) % 2
    }

    /// A value is split into chunks, and one that is not full ends it.
    fn store(&self, key: u64, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(value).map_err(malformed)?;
        let end = text.len().is_multiple_of(CHUNK).then_some(&[][..]);
        let mut chunks = text.chunks(CHUNK).chain(end).enumerate();
        chunks
            .try_for_each(|(index, it)| self.world.set_value(&format!("report {key}.{index}"), it))
    }

    fn load<T: DeserializeOwned>(&self, rank: Rank, key: u64) -> Result<T> {
        let mut text = Vec::new();
        for index in 0.. {
            let chunk = self.world.get_value(rank, &format!("report {key}.{index}"))?;
            text.extend(&chunk);
            if chunk.len() < CHUNK {
                break;
            }
        }
        serde_json::from_slice(&text).map_err(malformed)
    }
}

fn malformed(cause: serde_json::Error) -> Error {
    error!(Internal, "a rank's report is malformed: {cause}")
}
