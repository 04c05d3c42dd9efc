//! Groups. Their calls that wait are in `calls`, and those that do not in `started`.

mod calls;
mod started;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tensorlane_base::Wait;
use tensorlane_collective::Operation;
use tensorlane_memory_registry::{Descriptor, DescriptorMut};

use crate::wait::{Awaiting, WaitOptions};
use crate::{Cancel, ErrorKind, Result, Tensor, World};

/// Ranks that make the same calls in the same order, from [`World::group`].
///
/// Every call compares the members' operations, dtypes, lengths and roots, and fails with both
/// calls if they differ. Any error poisons the group: from then on every member's calls fail with
/// that first cause. A root is a member's place in the group, not its rank in the world.
///
/// It waits as the handle that made it does, and keeps the world open. One thread may call at a time.
///
/// ```
/// # fn main() -> tensorlane::Result<()> {
/// use tensorlane::{Reduce, Tensor, World};
///
/// let world = World::join()?;
/// let all = world.group("all", 0..world.size())?;
/// let count = all.all_reduce(&Tensor::scalar(1u64), Reduce::Sum)?;
/// assert_eq!(count, Tensor::scalar(world.size() as u64));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Group {
    pub(crate) shared: Arc<tensorlane_collective::Group>,
    pub(crate) world: World,
}

impl World {
    /// The group of these ranks, in this order, for collective operations. Each of them must ask
    /// for it by the same name, but need not wait for the others to. Asking again gives the same
    /// group, or a new one once a member's replacement has been [accepted](Self::accept) or an attached
    /// member has gone.
    pub fn group(&self, name: &str, ranks: impl IntoIterator<Item = usize>) -> Result<Group> {
        // More than that cannot be right, and may be endless.
        let ranks: Vec<_> = ranks.into_iter().take(self.endpoint().rank_limit()? + 1).collect();
        let shared = self.groups().get(self.endpoint(), name, &ranks, self.wait_options.start())?;
        Ok(Group { shared, world: self.clone() })
    }
}

impl Group {
    /// The members' ranks in the world.
    pub fn ranks(&self) -> &[usize] {
        self.shared.ranks()
    }

    /// This rank's place in [`ranks`](Self::ranks).
    pub fn index(&self) -> usize {
        self.shared.index()
    }

    /// A handle on the same group, through which each call fails after `timeout`, and names the ranks
    /// that had not come.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), world: self.world.with_timeout(timeout) }
    }

    /// A handle on the same group, through which each call fails once `cancel` is thrown. Like any
    /// error, that poisons the group.
    #[must_use]
    pub fn with_cancel(&self, cancel: &Cancel) -> Self {
        Self { shared: self.shared.clone(), world: self.world.with_cancel(cancel) }
    }

    #[inline]
    pub(crate) fn wait(&self) -> Wait<'_> {
        self.world.wait_options.start()
    }

    /// Any call whose result is a new tensor. Not public API.
    #[doc(hidden)]
    #[inline]
    pub fn to_new(&self, operation: Operation, input: Descriptor<'_>) -> Result<Tensor> {
        self.shared.to_new(operation, input, self.wait())
    }

    /// Any call whose result replaces its input. Not public API.
    #[doc(hidden)]
    #[inline(always)]
    pub fn in_place(&self, operation: Operation, memory: DescriptorMut<'_>) -> Result<()> {
        self.shared.in_place(operation, memory, self.wait())
    }

    /// Takes the turn of a call whose arguments a binding has refused. Not public API.
    #[doc(hidden)]
    pub fn refuse(&self) -> Result<()> {
        self.shared.refuse(self.wait())
    }

    /// The group of the members that give the same `color`, in the order of their keys and then of their
    /// places here. Every member must call it, and one that gives no color gets no group.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let part = self.shared.split(color, key, self.wait())?;
        part.map(|(name, ranks)| self.world.group(&name, ranks)).transpose()
    }

    /// Makes the calls in `work` on another thread, and returns at once. They come after all that
    /// this rank has called or started on the group, and any later call first waits for them.
    ///
    /// It is for calls that depend on each other. One call needs no thread: see
    /// [`start_all_reduce`](Self::start_all_reduce).
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<Started<T>> {
        let group = self.clone();
        let cancel = self.world.wait_options.cancel.clone();
        let wait_options = WaitOptions { timeout: None, cancel };
        let work = self.shared.start(move || work(&group))?;
        Ok(Started { work, wait_options, awaiting: Awaiting::default() })
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("ranks", &self.ranks()).finish()
    }
}

/// Collective calls that go on while the caller does something else, and end in a `T`. Dropping it
/// does not stop them, since the other members depend on them. It is a [`Future`] too.
#[must_use = "only waiting tells whether it failed"]
pub struct Started<T> {
    pub(crate) work: tensorlane_collective::Started<T>,
    pub(crate) wait_options: WaitOptions,
    awaiting: Awaiting,
}

impl<T> Started<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.work.is_ready()
    }

    /// Waits for the result. A timeout of the group's counts from the start of each call.
    pub fn wait(self) -> Result<T> {
        self.work.wait(self.wait_options.start())?
    }

    /// Waits at most `timeout`. With `None` the calls are still going on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<T>> {
        match self.work.wait(Wait::new(Some(timeout), self.wait_options.cancel.as_ref())) {
            Err(error) if error.kind() == ErrorKind::DeadlineExceeded => Ok(None),
            outcome => outcome?.map(Some),
        }
    }
}

impl<T> Future for Started<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { work, wait_options, awaiting } = self.get_mut();
        let wait = ready!(awaiting.poll(work.completion(), wait_options, context.waker()))?;
        Poll::Ready(work.wait(wait)?)
    }
}

impl<T> fmt::Debug for Started<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Started").finish_non_exhaustive()
    }
}
