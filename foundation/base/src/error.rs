//! The one error type, and its form on the wire.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::Rank;

/// A result whose error is tensorlane's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of failure an [`Error`] is. The numbers are TensorFlow's and gRPC's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller gave up the operation.
    Cancelled = 1,
    /// An argument, a setting or a file is wrong.
    InvalidArgument = 3,
    /// The time allowed ran out.
    DeadlineExceeded = 4,
    /// Nothing has the name that was asked for.
    NotFound = 5,
    /// The name is taken.
    AlreadyExists = 6,
    /// A secret or a permission was refused.
    PermissionDenied = 7,
    /// A limit was reached.
    ResourceExhausted = 8,
    /// The call is not possible now, as after the world's `close` or in a forked child.
    FailedPrecondition = 9,
    /// The other side gave up the operation.
    Aborted = 10,
    /// There is nothing more to read, as in a queue that is closed and empty.
    OutOfRange = 11,
    /// This build cannot do what was asked.
    Unimplemented = 12,
    /// The system or a peer broke its contract.
    Internal = 13,
    /// A rank has died, gone silent or left.
    Unavailable = 14,
    /// Stored data is damaged.
    DataLoss = 15,
}

impl ErrorKind {
    fn from_code(code: u8) -> Self {
        use ErrorKind::*;
        let kinds = [
            Cancelled,
            InvalidArgument,
            DeadlineExceeded,
            NotFound,
            PermissionDenied,
            ResourceExhausted,
            FailedPrecondition,
            Aborted,
            Unimplemented,
            Unavailable,
            AlreadyExists,
            OutOfRange,
            DataLoss,
        ];
        kinds.into_iter().find(|&kind| kind as u8 == code).unwrap_or(Internal)
    }
}

/// A failure: its kind, one line that explains it, and the rank at fault if there is one.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Inner>);

#[derive(Clone, PartialEq, Eq)]
struct Inner {
    kind: ErrorKind,
    message: String,
    rank: Option<Rank>,
}

impl Error {
    /// Makes an error. Control characters are escaped, so the message is always one line and a
    /// name inside it cannot drive a terminal.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let mut line = String::new();
        for c in message.to_string().chars() {
            if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
        }
        Self(Box::new(Inner { kind, message: line, rank: None }))
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank whose death, silence or failure caused this error.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// Names the rank at fault, unless one is named already: the first cause wins.
    #[must_use]
    #[doc(hidden)]
    pub fn caused_by(mut self, rank: usize) -> Self {
        self.0.rank.get_or_insert(rank);
        self
    }

    /// Puts `what` and a colon before the message.
    #[must_use]
    #[doc(hidden)]
    pub fn context(self, what: impl fmt::Display) -> Self {
        self.reworded(format_args!("{what}: {self}"))
    }

    /// Puts a semicolon and `note` after the message.
    #[must_use]
    #[doc(hidden)]
    pub fn with_note(self, note: impl fmt::Display) -> Self {
        self.reworded(format_args!("{self}; {note}"))
    }

    fn reworded(&self, message: fmt::Arguments<'_>) -> Self {
        let mut error = Self::new(self.kind(), message);
        error.0.rank = self.rank();
        error
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Readable, because this is what `main` prints when it returns an error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind as Io;
        let error = tensorlane_os::limits::explain_open(error);
        let kind = match error.kind() {
            Io::NotFound => ErrorKind::NotFound,
            Io::PermissionDenied => ErrorKind::PermissionDenied,
            Io::OutOfMemory | Io::StorageFull | Io::QuotaExceeded => ErrorKind::ResourceExhausted,
            Io::InvalidInput | Io::InvalidData | Io::UnexpectedEof | Io::IsADirectory => {
                ErrorKind::InvalidArgument
            }
            _ => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}

/// The error for a thread that did not start, with the limit that stopped it.
#[cold]
pub fn no_thread(cause: io::Error) -> Error {
    Error::from(tensorlane_os::limits::explain_thread(cause)).context("cannot start a thread")
}

/// Adds context to a result's error: what was being done when it failed.
pub trait Context<T> {
    /// Puts the text from `what` before the error's message.
    fn context<D: fmt::Display>(self, what: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    #[inline]
    fn context<D: fmt::Display>(self, what: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().context(what()))
    }
}

/// Runs `work`, and turns a panic into an error that names `what` and quotes the panic's message.
#[inline]
pub fn catching<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let error = panicked(what, &*panic);
        contain(|| drop(panic));
        Err(error)
    })
}

/// Runs user code, such as a `Drop` or a log subscriber, and swallows any panic so that the calling
/// thread survives. The panic hook has already reported it.
pub fn contain(work: impl FnOnce()) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
        // The payload's destructor is user code, and may panic too.
        catch_unwind(AssertUnwindSafe(|| drop(panic))).unwrap_or_else(std::mem::forget);
    }
}

#[cold]
fn panicked(what: &str, panic: &(dyn Any + Send)) -> Error {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or(panic.downcast_ref().copied()).unwrap_or("?");
    Error::new(ErrorKind::Internal, format_args!("{what} panicked: {message}"))
}

/// An [`Error`] in the form that is sent to another rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    code: u8,
    message: String,
    rank: Option<Rank>,
}

impl Report {
    /// The message is cut to this many bytes, so that a report fits one small message.
    pub const MAX_MESSAGE: usize = 2000;
}

#[doc(hidden)]
impl From<&Error> for Report {
    fn from(error: &Error) -> Self {
        let mut message = error.0.message.clone();
        if message.len() > Self::MAX_MESSAGE {
            let end = (0..Self::MAX_MESSAGE - 3).rfind(|&at| message.is_char_boundary(at));
            message.replace_range(end.unwrap_or(0).., "...");
        }
        Self { code: error.kind() as u8, message, rank: error.rank() }
    }
}

#[doc(hidden)]
impl From<Report> for Error {
    fn from(report: Report) -> Self {
        let mut error = Self::new(ErrorKind::from_code(report.code), report.message);
        error.0.rank = report.rank;
        error
    }
}

/// Makes an [`Error`] from an [`ErrorKind`]'s name and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::bail!($($error)+);
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_harmless_line() {
        let error = error!(NotFound, "no node {}", "a\nb\x1b[2J").context("c\r");
        assert_eq!(error.to_string(), r"c\r: no node a\nb\u{1b}[2J");
    }

    #[test]
    fn the_first_cause_survives_context_and_the_wire() {
        let error = error!(Unavailable, "died").caused_by(3).context("step 1").caused_by(0);
        let arrived = Error::from(Report::from(&error));
        assert_eq!((arrived.kind(), arrived.rank()), (ErrorKind::Unavailable, Some(3)));
        assert_eq!(arrived.to_string(), "step 1: died");
    }

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        let expected = Err::<(), _>(error!(Internal, "it panicked: at 7"));
        let number = 7;
        assert_eq!(catching("it", || panic!("at 7")), expected);
        assert_eq!(catching("it", || panic!("at {number}")), expected);
    }

    #[test]
    fn a_long_report_is_cut_between_characters() {
        let report = Report::from(&error!(Internal, "x{}", "é".repeat(5000)));
        assert!(report.message.len() <= Report::MAX_MESSAGE && report.message.ends_with("é..."));
    }
}
