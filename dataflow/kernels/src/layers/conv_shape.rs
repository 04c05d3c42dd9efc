//! The dimensions of a convolution, which every algorithm for it takes.

use super::window::Window;
use crate::arithmetic::matmul;

/// Which of a convolution's output and its two gradients a node computes.
#[derive(Clone, Copy, PartialEq)]
pub enum ConvResult {
    Output,
    InputGradient,
    FilterGradient,
}

/// A convolution's sizes. Each of its groups has an equal share of the channels and the filters.
#[derive(Clone, Copy)]
pub struct Conv {
    pub window: Window,
    pub channels: usize,
    pub filters: usize,
    pub groups: usize,
}

impl Conv {
    /// The channels in a group.
    pub fn channels_per_group(&self) -> usize {
        self.channels / self.groups
    }

    /// The filters in a group.
    pub fn filters_per_group(&self) -> usize {
        self.filters / self.groups
    }

    /// The number of input elements that contribute to one output element.
    pub fn patch(&self) -> usize {
        self.window.rows.size * self.window.columns.size * self.channels_per_group()
    }

    pub fn cost(&self) -> u64 {
        // Groups with few filters leave most of a SIMD vector unused.
        let filters = self.groups.saturating_mul(self.filters_per_group().max(4));
        let outputs = self.window.output_dims(filters).into_iter().fold(1, usize::saturating_mul);
        matmul::cost(outputs, self.patch())
    }
}
