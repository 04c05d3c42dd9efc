//! Ops that compute with their elements, and so have a loop for each dtype.

pub mod binary;
pub mod cast;
pub mod checks;
pub mod combine;
pub mod compare;
pub mod complex;
pub mod elementary;
pub mod matmul;
pub mod operators;
pub mod qr;
pub mod range;
pub mod reduce;
pub mod scan;
pub mod search;
pub mod segments;
pub mod softmax;
pub mod transcendental;
pub mod unary;
