//! Writing frames to the control stream.

use tensorlane_base::Error;
use tensorlane_tensor::SharedBytes;

use super::frame::SMALL;
use super::stream::Stream;

/// Joining the parts of a frame this short costs less than having the kernel gather them.
const MAX_COPIED: usize = 2048;

pub struct Control {
    pub stream: Stream,
    /// What the stream had no room for.
    pub unsent: Vec<u8>,
    /// Why the connection ends, once the messages that have arrived are delivered.
    pub ending: Option<Error>,
}

impl Control {
    pub fn new(stream: Stream) -> Self {
        Self { stream, unsent: Vec::new(), ending: None }
    }

    #[cold]
    pub fn hang_up(&mut self, error: Error) {
        self.ending.get_or_insert(error);
        self.stream.end();
    }

    /// Sends whole frames. Says false, having sent nothing, if there is no room. If the stream fails
    /// meanwhile, they count as sent.
    #[inline]
    pub fn send(&mut self, parts: &[SharedBytes<'_>]) -> bool {
        if self.unsent.len() >= SMALL || self.ending.is_some() {
            return false;
        }
        let mut written = 0;
        let is_long = parts.iter().map(|part| part.len()).sum::<usize>() > MAX_COPIED;
        if is_long && self.unsent.is_empty() && self.stream.is_writable() {
            match self.stream.write(parts) {
                Ok(len) => written = len,
                Err(error) => self.hang_up(error),
            }
        }
        for part in parts {
            part.part(written.min(part.len())..part.len()).append_to(&mut self.unsent);
            written = written.saturating_sub(part.len());
        }
        self.flush();
        true
    }

    /// Writes what it can of `unsent`, and says whether that was anything.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let before = self.unsent.len();
        while !self.unsent.is_empty() && self.stream.is_writable() && self.ending.is_none() {
            match self.stream.write(&[SharedBytes::from(&self.unsent)]) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(error) => self.hang_up(error),
            }
        }
        self.unsent.len() < before
    }
}
