//! What each optimizer does to an element of a variable, and to those of its slots.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use smallvec::SmallVec;

use crate::layers::float::Inexact;

/// An op's inputs, in its order. The variables and the gradient have one length.
pub struct Step<'a> {
    pub variables: SmallVec<[&'a mut [u8]; 4]>,
    pub scalars: &'a [&'a [u8]],
    pub gradient: &'a [u8],
    /// The op's one attribute: `use_nesterov`, `update_slots` or `multiply_linear_by_lr`.
    pub option: bool,
}

impl Step<'_> {
    fn scalars<T: Inexact, const N: usize>(&self) -> [T; N] {
        std::array::from_fn(|at| pod_read_unaligned(self.scalars[at]))
    }

    #[inline(always)]
    fn each<T: Inexact, const N: usize>(self, rule: impl Fn([T; N], T) -> [T; N]) {
        let gradient = cast_slice::<u8, T>(self.gradient);
        let mut variables = self.variables.into_iter();
        let mut variables: [&mut [T]; N] = std::array::from_fn(|_| {
            &mut cast_slice_mut(variables.next().unwrap_or_default())[..gradient.len()]
        });
        assert!(variables.iter().all(|variable| variable.len() == gradient.len()));
        for (at, &gradient) in gradient.iter().enumerate() {
            let new = rule(std::array::from_fn(|which| variables[which][at]), gradient);
            variables.iter_mut().zip(new).for_each(|(variable, new)| variable[at] = new);
        }
    }
}

/// Moves a running average towards `value`, keeping `decay` of it.
#[inline(always)]
fn blend<T: Inexact>(average: T, value: T, decay: T) -> T {
    average + (value - average) * (T::of(1.0) - decay)
}

pub fn gradient_descent<T: Inexact>(step: Step) {
    let [rate] = step.scalars();
    step.each(|[x], g: T| [x - g * rate]);
}

pub fn momentum<T: Inexact>(step: Step) {
    let [rate, momentum] = step.scalars();
    let nesterov = step.option;
    step.each(|[x, velocity], g: T| {
        let velocity = velocity * momentum + g;
        [x - if nesterov { g + velocity * momentum } else { velocity } * rate, velocity]
    });
}

/// Keras's form, in which the velocity already includes the learning rate.
pub fn keras_momentum<T: Inexact>(step: Step) {
    let [rate, momentum] = step.scalars();
    let nesterov = step.option;
    step.each(|[x, velocity], g: T| {
        let velocity = velocity * momentum - g * rate;
        [x + if nesterov { velocity * momentum - g * rate } else { velocity }, velocity]
    });
}

pub fn adam<T: Inexact>(step: Step) {
    let [power1, power2, rate, beta1, beta2, epsilon] = step.scalars();
    let one = T::of(1.0);
    let nesterov = step.option;
    let rate = rate * (one - power2).sqrt() / (one - power1);
    step.each(|[x, mean, square], g: T| {
        let mean = blend(mean, g, beta1);
        let square = blend(square, g * g, beta2);
        let direction = if nesterov { blend(mean, g, beta1) } else { mean };
        [x - direction * rate / (square.sqrt() + epsilon), mean, square]
    });
}

pub fn adagrad<T: Inexact>(step: Step) {
    let [rate] = step.scalars();
    adagrad_with(step, rate, T::of(0.0));
}

pub fn adagrad_v2<T: Inexact>(step: Step) {
    let [rate, epsilon] = step.scalars();
    adagrad_with::<T>(step, rate, epsilon);
}

fn adagrad_with<T: Inexact>(step: Step, rate: T, epsilon: T) {
    let accumulate = step.option;
    step.each(|[x, squares], g: T| {
        let squares = if accumulate { squares + g * g } else { squares };
        [x - g * rate / (squares.sqrt() + epsilon), squares]
    });
}

pub fn rms_prop<T: Inexact>(step: Step) {
    let [rate, decay, momentum, epsilon] = step.scalars();
    step.each(|[x, square, velocity], g: T| {
        let square = blend(square, g * g, decay);
        let velocity = velocity * momentum + g * rate / (square + epsilon).sqrt();
        [x - velocity, square, velocity]
    });
}

pub fn centered_rms_prop<T: Inexact>(step: Step) {
    let [rate, decay, momentum, epsilon] = step.scalars();
    step.each(|[x, mean, square, velocity], g: T| {
        let mean = blend(mean, g, decay);
        let square = blend(square, g * g, decay);
        let velocity = velocity * momentum + g * rate / (square - mean * mean + epsilon).sqrt();
        [x - velocity, mean, square, velocity]
    });
}

pub fn adadelta<T: Inexact>(step: Step) {
    let [rate, decay, epsilon] = step.scalars();
    step.each(|[x, square, past], g: T| {
        let square = blend(square, g * g, decay);
        let change = (past + epsilon).sqrt() / (square + epsilon).sqrt() * g;
        [x - change * rate, square, blend(past, change * change, decay)]
    });
}

/// Follow the regularised leader. Version 2 has one more scalar, a shrinkage.
pub fn ftrl<T: Inexact>(step: Step) {
    let scalar = |at: usize| pod_read_unaligned::<T>(step.scalars[at]).cast::<f64>();
    let rate = scalar(0);
    let l1 = scalar(1);
    let l2 = scalar(2);
    let last = step.scalars.len() - 1;
    let shrinkage = if last == 4 { scalar(3) } else { 0.0 };
    let power = -scalar(last);
    let scale = if step.option { rate } else { 1.0 };
    step.each(|state: [T; 3], g: T| {
        let [x, before, linear] = state.map(T::cast::<f64>);
        let g = g.cast::<f64>();
        let squares = before + g * g;
        let growth = (squares.powf(power) - before.powf(power)) / rate;
        let linear = linear + (g + 2.0 * shrinkage * x - growth * x) * scale;
        let quadratic = (squares.powf(power) / rate + 2.0 * l2) * scale;
        let excess = (linear.abs() - l1 * scale).max(0.0).copysign(linear);
        [-excess / quadratic, squares, linear].map(T::of)
    });
}
