//! Lending borrowed bytes to a transfer, which needs a buffer that it can own.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use tensorlane_base::{Promise, Wait};
use tensorlane_os::Origin;
use tensorlane_tensor::{BufferMut, Memory};

/// Dropping it waits until the buffer that it came with has been dropped, so that no read can land
/// in the bytes any more. A read ends when it has arrived or its peer is given up.
pub struct Loan {
    returned: Arc<Promise<()>>,
    origin: Origin,
}

/// The borrower's end of a [`Loan`], which ends it when dropped.
pub struct Borrower(Arc<Promise<()>>);

impl Loan {
    pub(crate) fn new() -> (Self, Borrower) {
        let returned = Arc::<Promise<()>>::default();
        (Self { returned: returned.clone(), origin: Origin::here() }, Borrower(returned))
    }

    /// Gives `borrow` a buffer of `bytes`, and does not return before that buffer has been dropped.
    pub(crate) fn scoped<T>(bytes: &mut [u8], borrow: impl FnOnce(BufferMut) -> T) -> T {
        let (_loan, borrower) = Self::new();
        borrow(BufferMut::owning(Lent { bytes: NonNull::from(bytes), _borrower: borrower }))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // With no deadline and no switch, it cannot fail.
            let _ = self.returned.wait(Wait::FOREVER);
        }
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        self.0.keep(|| ());
    }
}

struct Lent {
    bytes: NonNull<[u8]>,
    _borrower: Borrower,
}

// SAFETY: it stands for a `&mut [u8]`, which any thread may use.
unsafe impl Send for Lent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Lent {}

// SAFETY: `scoped` has the bytes mutably borrowed, and neither returns nor unwinds until this drops.
unsafe impl Memory for Lent {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_loan_outlasts_a_buffer_that_went_to_another_thread() {
        let mut bytes = [0; 100];
        Loan::scoped(&mut bytes, |mut buffer| {
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(20));
                buffer.fill(7);
            });
        });
        assert_eq!(bytes, [7; 100]);
    }
}
