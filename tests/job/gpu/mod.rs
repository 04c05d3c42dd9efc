//! GPU tensors. These run against a double of CUDA, and in `make gpu-bundle` on a real GPU.
#![allow(unsafe_code)]

mod choice;
mod collectives;
mod graphs;
mod kernels;
mod memory;
mod published;
mod started;
mod transfers;
mod verbs;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, Sender};

use libloading::Library;
use tensorlane::{Gpu, GpuTensor};

use crate::cuda;
use crate::harness::*;

/// What a staged transfer is cut into.
const PIECE: usize = 4 * MIB;

fn with_gpus(size: usize) -> Job {
    Job::of(size).with("LD_LIBRARY_PATH", cuda::library_path())
}

/// Skips a test that needs to steer the double.
fn has_double() -> bool {
    if cuda::is_real() {
        skip("it steers the double of CUDA, and this run has a real GPU");
    }
    !cuda::is_real()
}

fn on_gpu(world: &World, seed: u64, len: usize) -> GpuTensor {
    world.gpu().unwrap().upload(&pattern(world, seed, len)).unwrap()
}

#[track_caller]
fn assert_on_gpu(gpu: &Gpu, tensor: &GpuTensor, seed: u64, len: usize) {
    assert_pattern(&gpu.download(tensor).unwrap(), seed, len);
}

/// The driver, as a user's program calls it on a rank's stream.
struct User {
    driver: ManuallyDrop<Library>,
    stream: usize,
}

impl User {
    /// Makes the context current on this thread.
    fn of(gpu: &Gpu) -> Self {
        Self::on(gpu.ordinal(), gpu.stream())
    }

    fn on(ordinal: usize, stream: usize) -> Self {
        // SAFETY: the types are those of cuda.h.
        unsafe {
            let driver = Library::new("libcuda.so.1").unwrap();
            let mut context = 0;
            let retain =
                driver.get::<extern "C" fn(&mut usize, i32) -> i32>(b"cuDevicePrimaryCtxRetain");
            assert_eq!(retain.unwrap()(&mut context, ordinal as i32), 0);
            assert_eq!(
                driver.get::<extern "C" fn(usize) -> i32>(b"cuCtxPushCurrent_v2").unwrap()(context),
                0
            );
            Self { driver: ManuallyDrop::new(driver), stream }
        }
    }

    /// Holds the stream up until the result is dropped.
    fn hold(&self) -> Sender<()> {
        type Launch = extern "C" fn(usize, extern "C" fn(*mut c_void), *mut c_void) -> i32;
        extern "C" fn wait(gate: *mut c_void) {
            // SAFETY: `hold` gave this call the box.
            let _ = unsafe { Box::from_raw(gate.cast::<Receiver<()>>()) }.recv();
        }
        let (key, gate) = mpsc::channel::<()>();
        // SAFETY: the type is that of cuda.h.
        let launch = unsafe { self.driver.get::<Launch>(b"cuLaunchHostFunc") }.unwrap();
        assert_eq!(launch(self.stream, wait, Box::into_raw(Box::new(gate)).cast()), 0);
        key
    }

    /// Stands for a kernel that writes `len` bytes.
    fn fill(&self, address: u64, value: u8, len: usize) {
        type Fill = extern "C" fn(u64, u8, usize, usize) -> i32;
        // SAFETY: the type is that of cuda.h.
        let fill = unsafe { self.driver.get::<Fill>(b"cuMemsetD8Async") }.unwrap();
        assert_eq!(fill(address, value, len, self.stream), 0);
    }
}
