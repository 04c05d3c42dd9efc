//! Dropping callers' buffers on a thread that does nothing else.
//!
//! That runs their code, which may block, or drop the last handle on the world.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tensorlane_transport::Region;

type Thread = (Sender<Arc<Region>>, JoinHandle<()>);

/// Its thread starts with the first buffer.
#[derive(Default)]
pub struct Disposal(Mutex<Option<Thread>>);

impl Disposal {
    /// Returns at once. While no thread can be started, the regions stay in `regions`.
    pub fn hand_over(&self, regions: &mut Vec<Arc<Region>>) {
        if regions.is_empty() {
            return;
        }
        let mut thread = self.0.lock();
        if thread.is_none() {
            let (sender, all) = mpsc::channel();
            let builder = thread::Builder::new().name("tl-drop".into());
            *thread = builder
                .spawn(|| all.into_iter().for_each(drop))
                .ok()
                .map(|handle| (sender, handle));
        }
        if let Some((sender, _)) = &*thread {
            regions.drain(..).for_each(|region| drop(sender.send(region)));
        }
    }

    /// Waits for all that was handed over, and drops `last` too.
    pub fn finish(&self, last: Vec<Arc<Region>>) {
        let thread = self.0.lock().take();
        if let Some((sender, handle)) = thread {
            drop(sender);
            if handle.thread().id() != thread::current().id() {
                let _ = handle.join();
            }
        }
        drop(last);
    }
}
