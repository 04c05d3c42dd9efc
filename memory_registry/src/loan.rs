//! Lending borrowed bytes to a transfer, which needs a buffer that it can own.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use tensorlane_base::{Promise, Wait};
use tensorlane_os::Origin;
use tensorlane_tensor::{Buffer, BufferMut, Memory};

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

    /// Ends it without waiting.
    ///
    /// # Safety
    ///
    /// The caller must see to it that no read lands in the bytes once they are no longer borrowed.
    pub unsafe fn dismiss(self) {
        self.returned.keep(|| ());
    }

    /// Gives `borrow` a buffer of `bytes`, and does not return before that buffer has been dropped.
    pub(crate) fn scoped<T>(bytes: &mut [u8], borrow: impl FnOnce(BufferMut) -> T) -> T {
        // SAFETY: the bytes are mutably borrowed until the loan has dropped, even by unwinding.
        let (buffer, _loan) = unsafe { Self::of(NonNull::from(bytes)) };
        borrow(buffer)
    }

    /// The same for bytes that are only read, and for every clone of the buffer.
    pub fn scoped_to_read<T>(bytes: &[u8], borrow: impl FnOnce(Buffer) -> T) -> T {
        let (_loan, borrower) = Self::new();
        borrow(Buffer::new(Lent { bytes: bytes.into(), is_writable: false, _borrower: borrower }))
    }

    /// # Safety
    ///
    /// `bytes` must be writable, and left to the buffer, until the loan has been dropped.
    pub(crate) unsafe fn of(bytes: NonNull<[u8]>) -> (BufferMut, Self) {
        let (loan, borrower) = Self::new();
        (BufferMut::owning(Lent { bytes, is_writable: true, _borrower: borrower }), loan)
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
    is_writable: bool,
    _borrower: Borrower,
}

// SAFETY: it stands for a reference to bytes, which any thread may use.
unsafe impl Send for Lent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Lent {}

// SAFETY: the lender has the bytes borrowed, mutably if they are writable, until this drops.
unsafe impl Memory for Lent {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        self.is_writable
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
