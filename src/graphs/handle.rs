//! The inputs and the results of eager calls.

use std::fmt;

use tensorlane_base::Wait;
use tensorlane_master::eager;

use super::context::Context;
use crate::{DType, Result, Tensor};

/// A tensor, a variable or a queue that is on some device, or will be once its call has run.
///
/// Clones share it, and its memory is freed when the last drops. A [`Tensor`] converts into one,
/// and is then sent to each call that takes it.
#[derive(Clone)]
pub struct Handle {
    pub(crate) value: eager::Handle,
    /// What made it.
    pub(crate) context: Option<Context>,
}

impl From<Tensor> for Handle {
    fn from(tensor: Tensor) -> Self {
        Self { value: tensor.into(), context: None }
    }
}

impl Handle {
    /// One handle for `parts`, which have one dtype and are each on another rank.
    ///
    /// Each node of a function that takes it reads the part on its own device. An op that takes it
    /// and names no task runs on each of those devices, and its results are packed.
    pub fn pack(parts: &[&Self]) -> Result<Self> {
        let value = eager::Handle::pack(parts.iter().map(|it| it.value.clone()).collect())?;
        Ok(Self { value, context: parts.iter().find_map(|it| it.context.clone()) })
    }

    /// What it was packed from, in order. There are none if it is not packed.
    pub fn parts(&self) -> Vec<Self> {
        let part = |it: &eager::Handle| Self { value: it.clone(), context: self.context.clone() };
        self.value.parts().iter().map(part).collect()
    }

    /// Its dtype, which is known at once. A variable, a queue or a list has none.
    pub fn dtype(&self) -> Option<DType> {
        DType::from_code(self.value.code().0)
    }

    /// The whole name of the device that has it, if a call made it and it is not packed.
    pub fn device(&self) -> Option<String> {
        self.value.device().map(|it| it.to_string())
    }

    /// Waits for its call, and gives its shape. Its data does not move.
    pub fn shape(&self) -> Result<Vec<usize>> {
        self.value.shape(self.wait())
    }

    /// Waits for its call, and reads it into this rank's memory.
    pub fn tensor(&self) -> Result<Tensor> {
        self.value.tensor(self.wait())
    }

    fn wait(&self) -> Wait<'_> {
        self.context.as_ref().map_or(Wait::FOREVER, |it| it.wait_options.start())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({}", self.value.code())?;
        match (self.device(), self.value.parts().len()) {
            (Some(device), _) => write!(f, " on {device})"),
            (None, 0) => write!(f, ")"),
            (None, parts) => write!(f, " in {parts} parts)"),
        }
    }
}
